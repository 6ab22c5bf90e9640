// The units of work that tile_attention shares out, and what its two kinds of block have in common.
#pragma once

#include "attention/attention.cuh"
#include "common/wgmma.cuh"

namespace pelton::tiled {

constexpr int kGroupRows = 64;

// Other blocks run in lockstep.
__host__ __device__ constexpr bool is_pipelined(int head_size, bool hopper) {
  return hopper && head_size <= 2 * kWidestSlice;
}

struct BlockShape {
  int groups;  // that compute
  int stages;
  int blocks;                                  // on a multiprocessor
  int copying_registers, computing_registers;  // 0 if no group only copies

  __host__ __device__ constexpr int threads() const {
    return (groups + (copying_registers > 0)) * kGroupThreads;
  }
};

__host__ __device__ constexpr int query_bytes(int head_size, int groups) {
  return groups * head_panels(head_size) * kGroupRows * kPanelRowBytes;
}

// An item for one slice of a KV head.
struct Unit {
  int head, slice, slot;
  int first_token;  // what its pairs count from
  int first_pair, end_pair;
  int first_tile, stop_tile;
  int first_key, last_key;

  // Subsplits start from here: the window's first tile, or one of the few masked ones before it.
  __device__ static int first_round(int first_key) { return first_key / kTileKeys & -kSubsplits; }

  __device__ int tiles() const { return last_key / kTileKeys + 1; }

  // Tiles are visited subsplit by subsplit. After the last comes -1.
  __device__ int after(int tile) const {
    const int split = tile & -kSplitTiles, subsplit = tile & (kSubsplits - 1);
    if (tile + kSubsplits < min(tiles(), split + kSplitTiles)) return tile + kSubsplits;
    const int start = first_key ? max(split, first_round(first_key)) : split;
    const int next = subsplit + 1 < kSubsplits ? start + subsplit + 1 : split + kSplitTiles;
    return next < tiles() && next != stop_tile ? next : -1;
  }

  __device__ bool starts_subsplit(int tile) const {
    return (tile & (kSplitTiles - 1)) < kSubsplits ||
           (first_key && tile < first_round(first_key) + kSubsplits);
  }
};

// The nearest page in sight stands in for one that is not, which may have been released.
__device__ inline int find_page(const Attention& attention, const Unit& unit, int index) {
  const int* table = attention.tables.pages + int64_t(unit.slot) * attention.tables.width;
  index = min(index, unit.last_key / kPageTokens);
  return table[unit.first_key ? max(index, unit.first_key / kPageTokens) : index];
}

template <int kHeadSize, class Element>
__device__ void find_pages(const Attention& attention, const Unit& unit, int tile,
                           const Element* (&pages)[kTilePages]) {
#pragma unroll
  for (int i = 0; i < kTilePages; ++i) {
    const int page = find_page(attention, unit, tile * kTilePages + i);
    pages[i] = kv_page<Element, kHeadSize>(attention.kv, page, unit.head);
  }
}

// Items come heaviest first, so dealing them back and forth evens out the blocks' work.
__device__ inline int dealt(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <class Work>
__device__ bool has_unit(const Work& work, int round) {
  return dealt(round) < work.items() * work.attention.kv.heads * head_slices(Work::kHeadSize);
}

template <class Work>
__device__ Unit unit_of(const Work& work, int round) {
  constexpr unsigned kSlices = head_slices(Work::kHeadSize);
  const unsigned index = dealt(round), heads = work.attention.kv.heads;
  return work.unit(index / kSlices / heads, index / kSlices % heads, index % kSlices);
}

// The first of a computing thread's two pairs; the other is 8 further on.
template <int kHeadSize>
__device__ int thread_pair(const Unit& unit) {
  constexpr int kCopying = is_pipelined(kHeadSize, PELTON_HOPPER) ? kGroupThreads : 0;
  return unit.first_pair + (threadIdx.x - kCopying) / 32 * 16 + threadIdx.x % 32 / 4;
}

// Of a pair's head in q and in the output. Pairs past the end repeat the last.
template <int kHeadSize, class Work>
__device__ int64_t head_offset(const Work& work, const Unit& unit, int pair) {
  const Attention& attention = work.attention;
  const unsigned clamped = min(pair, unit.end_pair - 1), token = clamped / attention.group;
  const int kv_row = work.row(unit, token) * attention.kv.heads + unit.head;
  return (int64_t(kv_row) * attention.group + (clamped - token * attention.group)) * kHeadSize;
}

// A thread's part of its two rows of q, on its way from memory.
template <int kColumns>
struct Queries {
  Pack packs[2][kColumns / 32];

  template <class Work>
  __device__ void fetch(const Work& work, const Unit& unit, int first_column = 0) {
    constexpr int kHeadSize = Work::kHeadSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* row = work.attention.q + first_column +
                        head_offset<kHeadSize>(work, unit, thread_pair<kHeadSize>(unit) + 8 * half);
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i)
        packs[half][i] = load_pack(row + i * 32 + threadIdx.x % 4 * 8);
    }
  }

  template <int kSteps>
  __device__ void arrange(Fragment (&fragments)[kSteps]) const {
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      const Pack pairs = transposed(packs[i % 2][i / 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) fragments[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2] = pairs.pairs[j];
    }
  }
};

// Some panels of FP8 keys and values, on their way through a warpgroup's registers.
template <int kHeadSize, int kPanels>
class Fp8Panels {
 public:
  __device__ Fp8Panels(const Unit& unit, int tile, int first_panel,
                       const fp8* (&pages)[kTilePages]) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      int run = 0;
      for_each_kv_run<kHeadSize, kGroupThreads, 8>(
          tile, first_panel + panel, unit.last_key, [&](int i) { return pages[i]; },
          [&](int key, int column, const fp8* source, bool valid) {
            offsets_[run] = swizzle((key * kPanelWidth + column) * sizeof(bf16));
            bytes_[panel][run++] = valid ? __ldcg(reinterpret_cast<const uint2*>(source)) : uint2{};
          });
    }
  }

  __device__ void dequantize_into(uint32_t target) const {
#pragma unroll
    for (int i = 0; i < kPanels * kTilePages; ++i) {
      const int panel = i / kTilePages, run = i % kTilePages;
      *shared_pointer<Pack>(target + panel * kKvPanelBytes + offsets_[run]) =
          dequantize_fp8(bytes_[panel][run]);
    }
  }

 private:
  uint2 bytes_[kPanels][kTilePages];
  uint32_t offsets_[kTilePages];
};

template <int kColumns, int kSteps>
__device__ void start_scores(Sums& scores, const Fragment (&q)[kSteps], uint32_t keys,
                             bool adds = false) {
#if PELTON_HOPPER
  const Operand panel(keys);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    wgmma<false>(scores, q[step], panel + (step / 4 * kKvPanelBytes + step % 4 * 32),
                 adds || step > 0);
  }
#else
  if (!adds) clear(scores);
#pragma unroll
  for (int p = 0; p < kSteps / 4; ++p) multiply_keys(scores, q + 4 * p, keys + p * kKvPanelBytes);
#endif
  commit_mmas();
}

template <int kPanels>
__device__ void start_output(Sums (&out)[kPanels], const Fragment (&weights)[4], uint32_t values) {
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
#if PELTON_HOPPER
    const Operand panel(values + p * kKvPanelBytes);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<true>(out[p], weights[step], panel + step * 2 * kSwizzleSpan, true);
    }
#else
    multiply_values(out[p], weights, values + p * kKvPanelBytes);
#endif
  }
  commit_mmas();
}

}  // namespace pelton::tiled
