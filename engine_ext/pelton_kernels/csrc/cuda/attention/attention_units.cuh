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

// The values of a head that one unit takes.
__host__ __device__ constexpr int unit_size(int head_size, bool hopper) {
  return is_pipelined(head_size, hopper) ? head_size : slice_size(head_size);
}

__host__ __device__ constexpr int head_units(int head_size, bool hopper) {
  return head_size / unit_size(head_size, hopper);
}

struct BlockShape {
  int groups;  // that compute
  int stages;
  int blocks;                                  // on a multiprocessor
  int copying_registers, computing_registers;  // 0 if no group only copies
  bool stores_queries;                         // in shared memory, as panels
  int stored_blocks;  // of 8 columns: a thread's sums that its Rows may keep in shared memory

  __host__ __device__ constexpr int threads() const {
    return (groups + (copying_registers > 0)) * kGroupThreads;
  }
};

__host__ __device__ constexpr int query_bytes(int head_size, int groups) {
  return groups * head_panels(head_size) * kGroupRows * kPanelRowBytes;
}

// An item for one KV head, or for one slice of it.
struct Unit {
  int head, slice, slot;
  int first_token;  // what its pairs count from
  int first_pair, end_pair;
  int first_tile, stop_tile;
  int first_key, last_key;
  int first_position;    // of its first token
  int common_key;        // every row sees the keys up to it, wherever it stands
  bool is_split = true;  // otherwise all tiles form one subsplit

  // Subsplits start from here: the window's first tile, or one of the few masked ones before it.
  __device__ static int first_round(int first_key) { return first_key / kTileKeys & -kSubsplits; }

  __device__ int tiles() const { return last_key / kTileKeys + 1; }

  __device__ bool follows_peak(int tile) const { return is_split && in_first_split(tile); }

  // From one tile of a subsplit to its next.
  __device__ int stride() const { return is_split ? kSubsplits : 1; }

  __device__ int subsplit_end(int tile) const {
    return is_split ? min(tiles(), (tile & -kSplitTiles) + kSplitTiles) : tiles();
  }

  // The first tile of the subsplit that follows this tile's, or -1.
  __device__ int next_subsplit(int tile) const {
    const int split = tile & -kSplitTiles, subsplit = tile & (kSubsplits - 1);
    const int start = first_key ? max(split, first_round(first_key)) : split;
    const int next = subsplit + 1 < kSubsplits ? start + subsplit + 1 : split + kSplitTiles;
    return is_split && next < tiles() && next != stop_tile ? next : -1;
  }

  // Tiles are visited subsplit by subsplit. After the last comes -1.
  __device__ int after(int tile) const {
    return tile + stride() < subsplit_end(tile) ? tile + stride() : next_subsplit(tile);
  }

  __device__ bool starts_subsplit(int tile) const {
    return is_split && ((tile & (kSplitTiles - 1)) < kSubsplits ||
                        (first_key && tile < first_round(first_key) + kSubsplits));
  }
};

// Where a page's first key is, in the matrix of a KeyLayout.
struct PagePlace {
  int64_t line;
  int column;
};

template <class Work>
__device__ const auto* page_start(const Work& work, PagePlace page) {
  return work.lines() + page.line * work.layout().line_width + page.column;
}

template <class Work, class Element>
__device__ void find_pages(const Work& work, const Unit& unit, int tile,
                           const Element* (&pages)[kTilePages]) {
#pragma unroll
  for (int i = 0; i < kTilePages; ++i) {
    pages[i] = page_start(work, work.find_page(unit, tile * kTilePages + i));
  }
}

// Items come heaviest first, so dealing them back and forth evens out the blocks' work.
__device__ inline int dealt(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <class Work>
__device__ bool has_unit(const Work& work, int round) {
  return dealt(round) < work.items() * work.heads() * head_units(Work::kHeadSize, PELTON_HOPPER);
}

template <class Work>
__device__ Unit unit_of(const Work& work, int round) {
  constexpr unsigned kSlices = head_units(Work::kHeadSize, PELTON_HOPPER);
  const unsigned index = dealt(round), heads = work.heads();
  return work.unit(index / kSlices / heads, index / kSlices % heads, index % kSlices);
}

// The first of a computing thread's two pairs; the other is 8 further on.
template <int kHeadSize>
__device__ int thread_pair(const Unit& unit) {
  constexpr int kCopying = is_pipelined(kHeadSize, PELTON_HOPPER) ? kGroupThreads : 0;
  return unit.first_pair + (threadIdx.x - kCopying) / 32 * 16 + threadIdx.x % 32 / 4;
}

// Pairs past the end repeat the last.
template <class Work>
__device__ const bf16* query_of(const Work& work, const Unit& unit, int pair) {
  return work.query(unit, min(pair, unit.end_pair - 1));
}

// Whether a thread's run among these 32 columns is part of the head, and no padding.
template <class Work>
__device__ bool is_in_head(const Work& work, int first_column) {
  const int size = work.layout().head_size;
  return size == Work::kHeadSize || first_column + int(threadIdx.x % 4 * 8) < size;
}

// Divides a thread's two rows by their totals, and writes the unit's slice of them.
template <int kSize, class Work, int kPanels>
__device__ void write_rows(const Work& work, const Unit& unit, const Softmax (&softmax)[2],
                           const Sums (&out)[kPanels]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pair = thread_pair<Work::kHeadSize>(unit) + 8 * half;
    bf16* target = work.output(unit, pair) + unit.slice * kSize + threadIdx.x % 4 * 8;
#pragma unroll
    for (int run = 0; run < kSize / 32; ++run) {
      Pack pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values = out[run / 2][run % 2 * 4 + i] + 2 * half;
        pairs.pairs[i] = attended(values[0], values[1], softmax[half]);
      }
      pairs = transposed(pairs);
      if (pair < unit.end_pair && is_in_head(work, run * 32)) store(target + run * 32, pairs);
    }
  }
}

// A thread's part of its two rows of q, on its way from memory.
template <int kColumns>
struct Queries {
  Pack packs[2][kColumns / 32];

  template <class Work>
  __device__ void fetch(const Work& work, const Unit& unit, int first_column = 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* row = query_of(work, unit, thread_pair<Work::kHeadSize>(unit) + 8 * half);
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i) {
        const int column = first_column + i * 32;
        packs[half][i] =
            is_in_head(work, column) ? load_pack(row + column + threadIdx.x % 4 * 8) : Pack{};
      }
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
          pool_layout(kHeadSize), tile, first_panel + panel, unit.last_key,
          [&](int i) { return pages[i]; },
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

// Where the tensor cores read a tile's keys or values.
#if PELTON_HOPPER
using Panels = Operand;
__device__ inline Panels panels_at(uint32_t address) { return Operand(address, kKvPanelBytes); }
#else
using Panels = uint32_t;
__device__ inline Panels panels_at(uint32_t address) { return address; }
#endif

template <int kColumns, int kSteps>
__device__ void start_scores(Sums& scores, const Fragment (&q)[kSteps], Panels keys,
                             bool adds = false) {
#if PELTON_HOPPER
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    wgmma_bf16(scores, q[step], keys + (step / 4 * kKvPanelBytes + step % 4 * 32),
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
__device__ void start_output(Sums (&out)[kPanels], const Fragment (&weights)[4], Panels values,
                             int adds = true) {
#if PELTON_HOPPER
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    wgmma_transposed(reinterpret_cast<float (&)[8 * kPanels][4]>(out), weights[step],
                     values + step * 2 * kSwizzleSpan, step > 0 ? 1 : adds);
  }
#else
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    if (!adds) clear(out[p]);
    multiply_values(out[p], weights, values + p * kKvPanelBytes);
  }
#endif
  commit_mmas();
}

}  // namespace pelton::tiled
