// What prompt_attention and prefix_attention share: many rows against the same tiles of keys.
//
// The rows of the product are (token, query head) pairs for one KV head. A block has one warpgroup
// that copies tiles into a ring, and others that take 64 rows each, by wgmma on Hopper and
// mma.sync elsewhere. Blocks stay resident and share out the units. A kernel describes its work as:
//
//   Work::kReadsOldKeys      whether no kernel of this step writes the keys
//   Work::shape(hopper)
//   work.items(), work.unit(item, head)
//   work.row(unit, token)    of q
//   Work::Rows(work, unit)   a thread's two rows, with mask(scores, tile),
//                            end_strand(tile, softmax, out) and finish(work, unit)
#pragma once

#include <algorithm>

#include "attention.cuh"
#include "wgmma.cuh"

namespace pelton::tiled {

constexpr int kGroupRows = 64;

struct BlockShape {
  int groups;  // that compute
  int stages;
  int blocks;  // on a multiprocessor
  int copying_registers, computing_registers;

  __host__ __device__ constexpr int threads() const { return (groups + 1) * kGroupThreads; }
};

__host__ __device__ constexpr int stage_bytes(int head_size) {
  return 2 * head_panels(head_size) * kKvPanelBytes;  // keys, then values
}

// Its ring fits the 99 KB of an sm_86 block.
__host__ __device__ constexpr BlockShape portable_shape(int head_size) {
  return {2, head_size == 64 ? 6 : 3, 1};
}

template <int kHeadSize, class Work>
struct Shape {
  static constexpr BlockShape kBlock = Work::shape(PELTON_HOPPER);
  static constexpr int kPanels = head_panels(kHeadSize);
  static constexpr int kStageBytes = stage_bytes(kHeadSize);
  static constexpr int kStages = kBlock.stages, kGroups = kBlock.groups;
};

struct Ring {
  Barriers full, empty;
  uint32_t buffers;
};

// An item for one KV head.
struct Unit {
  int head, slot;
  int first_token;  // what its pairs count from
  int first_pair, end_pair;
  int first_tile, stop_tile;
  int last_key;

  __device__ int tiles() const { return last_key / kTileKeys + 1; }

  // Tiles are visited strand by strand. After the last comes -1.
  __device__ int after(int tile) const {
    const int segment = tile & -kSegmentTiles, strand = tile & (kStrands - 1);
    if (tile + kStrands < min(tiles(), segment + kSegmentTiles)) return tile + kStrands;
    const int next = segment + (strand + 1 < kStrands ? strand + 1 : kSegmentTiles);
    return next < tiles() && next != stop_tile ? next : -1;
  }
};

__device__ inline bool starts_strand(int tile) { return (tile & (kSegmentTiles - 1)) < kStrands; }

// Items come heaviest first, so dealing them back and forth evens out the blocks' work.
__device__ inline int dealt(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <class Work>
__device__ bool has_unit(const Work& work, int round) {
  return dealt(round) < work.items() * work.attention.kv.heads;
}

template <class Work>
__device__ Unit unit_of(const Work& work, int round) {
  const unsigned index = dealt(round), heads = work.attention.kv.heads;
  return work.unit(index / heads, index % heads);
}

// The first of a computing thread's two pairs; the other is 8 further on.
__device__ inline int thread_pair(const Unit& unit) {
  return unit.first_pair + (threadIdx.x - kGroupThreads) / 32 * 16 + threadIdx.x % 32 / 4;
}

// Of a pair's head in q and in the output. Pairs past the end repeat the last.
template <int kHeadSize, class Work>
__device__ int64_t head_offset(const Work& work, const Unit& unit, int pair) {
  const Attention& attention = work.attention;
  const unsigned clamped = min(pair, unit.end_pair - 1), token = clamped / attention.group;
  const int kv_row = work.row(unit, token) * attention.kv.heads + unit.head;
  return (int64_t(kv_row) * attention.group + (clamped - token * attention.group)) * kHeadSize;
}

// Among four neighbouring lanes, swaps lane i's pair j with lane j's pair i. That turns 16 bytes of
// a row into what the tensor cores want, and back.
__device__ inline Pack transposed(Pack values) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      uint32_t &low = values.pairs[i], &high = values.pairs[i + bit];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
  return values;
}

// A thread's part of its two rows of q, on its way from memory.
template <int kHeadSize>
struct Queries {
  Pack packs[2][kHeadSize / 32];

  template <class Work>
  __device__ void fetch(const Work& work, int round) {
    *this = {};  // so that its registers are free until here
    if (!has_unit(work, round)) return;
    const Unit unit = unit_of(work, round);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* row =
          work.attention.q + head_offset<kHeadSize>(work, unit, thread_pair(unit) + 8 * half);
#pragma unroll
      for (int i = 0; i < kHeadSize / 32; ++i)
        packs[half][i] = load_pack(row + i * 32 + threadIdx.x % 4 * 8);
    }
  }

  template <int kSteps>
  __device__ void arrange(Fragment (&fragments)[kSteps]) const {
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      const Pack pairs = transposed(packs[i % 2][i / 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) fragments[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2] = pairs.pairs[j];
    }
  }
};

// FP8 passes through registers, a tile's worth of loads at a time.
template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const fp8* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  uint2 bytes[2 * head_panels(kHeadSize)][kTilePages];
  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int panel = 0; panel < 2 * head_panels(kHeadSize); ++panel) {
      int run = 0;
      for_each_kv_run<kHeadSize, kGroupThreads, 8>(
          tile, panel, unit.last_key, [&](int i) { return pages[i]; },
          [&](int key, int column, const fp8* source, bool valid) {
            const uint32_t offset = swizzle((key * kPanelWidth + column) * sizeof(bf16));
            visit(bytes[panel][run++], source, valid, target + panel * kKvPanelBytes + offset);
          });
    }
  };
  for_each_run([](uint2& run, const fp8* source, bool valid, uint32_t) {
    run = valid ? __ldcg(reinterpret_cast<const uint2*>(source)) : uint2{};
  });
  empty.wait(empty_lap);
  for_each_run([](uint2 run, const fp8*, bool, uint32_t place) {
    *shared_pointer<Pack>(place) = Fp8Scale().widen(run);
  });
  fence_async_proxy();
  full.arrive();
}

template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const bf16* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  empty.wait(empty_lap);
#pragma unroll
  for (int panel = 0; panel < 2 * head_panels(kHeadSize); ++panel) {
    copy_kv_panel<kHeadSize, kGroupThreads>(target + panel * kKvPanelBytes, tile, panel,
                                            unit.last_key, [&](int i) { return pages[i]; });
  }
  full.arrive_after_copies();
}

template <int kHeadSize, class Element, class Work>
__device__ void produce(const Work& work, const Unit& unit, const Ring& ring, RingCursor& place) {
  using S = Shape<kHeadSize, Work>;
  const Attention& attention = work.attention;
  const int* table = attention.tables.pages + int64_t(unit.slot) * attention.tables.width;
  for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
    const Element* pages[kTilePages];
#pragma unroll
    for (int i = 0; i < kTilePages; ++i) {
      const int page = table[min(tile * kTilePages + i, unit.last_key / kPageTokens)];
      pages[i] = kv_page<Element, kHeadSize>(attention.kv, page, unit.head);
    }
    fill_stage<kHeadSize>(unit, tile, pages, ring.buffers + place.stage * S::kStageBytes,
                          ring.empty[place.stage], place.lap ^ 1, ring.full[place.stage]);
    place.advance(S::kStages);
  }
}

template <int kHeadSize, int kSteps>
__device__ void start_scores(Sums& scores, const Fragment (&q)[kSteps], uint32_t keys) {
#if PELTON_HOPPER
  const Operand panel(keys);
#pragma unroll
  for (int step = 0; step < kHeadSize / 16; ++step) {
    wgmma<false>(scores, q[step], panel + (step / 4 * kKvPanelBytes + step % 4 * 32), step > 0);
  }
#else
  clear(scores);
#pragma unroll
  for (int p = 0; p < kSteps / 4; ++p) multiply_keys(scores, q + 4 * p, keys + p * kKvPanelBytes);
#endif
  commit_products();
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
  commit_products();
}

__device__ inline void release_stage(const Ring& ring, int stage) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) ring.empty[stage].arrive();
}

// For a warpgroup that has none of the unit's pairs.
template <int kStages>
__device__ void pass(const Unit& unit, const Ring& ring, RingCursor& place) {
  for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
    ring.full[place.stage].wait(place.lap);
    release_stage(ring, place.stage);
    place.advance(kStages);
  }
}

// Fetches the next round's queries once it has no more use for these.
template <int kHeadSize, class Work>
__device__ void consume(const Work& work, int round, const Unit& unit, Queries<kHeadSize>& queries,
                        const Ring& ring, RingCursor& place) {
  using S = Shape<kHeadSize, Work>;
  typename Work::Rows rows(work, unit);
  Fragment q[4 * S::kPanels] = {}, weights[4];
  Sums scores, out[S::kPanels] = {};
  Softmax softmax[2];
  float factors[2];
  const auto wait_for_tile = [&](RingCursor at) {
    ring.full[at.stage].wait(at.lap);
    fence_async_proxy();
  };
  // The tile after the one at `place`, which is ready when this returns.
  const auto following = [&](int tile) {
    const int next = unit.after(tile);
    RingCursor ahead = place;
    ahead.advance(S::kStages);
    if (next >= 0) wait_for_tile(ahead);
    return next;
  };
  const auto weigh_tile = [&](int tile) {
    pin(scores);
    rows.mask(scores, tile);
    factors[0] = weigh<kHeadSize>(scores, 0, softmax[0]);
    factors[1] = weigh<kHeadSize>(scores, 1, softmax[1]);
    pin(scores);
  };
  const auto release = [&](int stage) {
    wait_for_products<0>();
#pragma unroll
    for (Sums& panel : out) pin(panel);
    release_stage(ring, stage);
  };

  queries.arrange(q);
  wait_for_tile(place);
  begin_products();
  start_scores<kHeadSize>(scores, q, ring.buffers + place.stage * S::kStageBytes);
  wait_for_products<0>();
  weigh_tile(unit.first_tile);

  // Each tile's softmax runs while the tensor cores multiply the values of the tile before it.
  int strand = unit.first_tile;
  for (int tile = following(unit.first_tile);;) {
    round_weights(weights, scores, 0);
    round_weights(weights, scores, 1);
    const int stage = place.stage;
    const uint32_t values = ring.buffers + stage * S::kStageBytes + S::kPanels * kKvPanelBytes;
    place.advance(S::kStages);
    if (tile < 0) {
      begin_products();
      start_output(out, weights, values);
      queries.fetch(work, round + 1);
      release(stage);
      break;
    }
    begin_products();
    start_scores<kHeadSize>(scores, q, ring.buffers + place.stage * S::kStageBytes);
    start_output(out, weights, values);
    const int current = tile;
    const bool new_strand = starts_strand(tile);
    const Softmax before[2] = {softmax[0], softmax[1]};
    if (new_strand) softmax[0] = softmax[1] = {};
    wait_for_products<1>();
    weigh_tile(tile);
    tile = following(tile);  // its branch keeps ptxas from hoisting the next wait over the softmax
    release(stage);
    if (new_strand) {
      rows.end_strand(strand, before, out);
      strand = current;
#pragma unroll
      for (Sums& panel : out) clear(panel), pin(panel);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * S::kPanels; ++i) rescale(out[i / 2], i % 2, factors[i % 2]);
    }
  }
  rows.end_strand(strand, softmax, out);
  rows.finish(work, unit_of(work, round));  // read again, since the loop has no registers to spare
}

template <int kHeadSize, class Element, class Work>
__global__ void __launch_bounds__(Work::shape(PELTON_HOPPER).threads(),
                                  Work::shape(PELTON_HOPPER).blocks)
    tile_attention_kernel(const __grid_constant__ Work work) {
  using S = Shape<kHeadSize, Work>;
  __shared__ uint64_t barriers[2][S::kStages];
  const Ring ring = {Barriers(barriers[0]), Barriers(barriers[1]), dynamic_shared_memory()};
  let_next_kernel_start();
  if (threadIdx.x < S::kStages) {
    ring.full[threadIdx.x].init(kGroupThreads);
    ring.empty[threadIdx.x].init(S::kGroups * kGroupThreads / 32);
  }
  __syncthreads();
  RingCursor place;
  if (threadIdx.x < kGroupThreads) {
    shrink_registers<S::kBlock.copying_registers>();
    if (!Work::kReadsOldKeys) wait_for_inputs();
    for (int round = 0; has_unit(work, round); ++round) {
      produce<kHeadSize, Element>(work, unit_of(work, round), ring, place);
    }
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<S::kBlock.computing_registers>();
    Queries<kHeadSize> queries;
    wait_for_inputs();
    queries.fetch(work, 0);
    for (int round = 0; has_unit(work, round); ++round) {
      const Unit unit = unit_of(work, round);
      if (unit.first_pair + uniform(threadIdx.x / kGroupThreads - 1) * kGroupRows < unit.end_pair) {
        consume<kHeadSize>(work, round, unit, queries, ring, place);
      } else {
        pass<S::kStages>(unit, ring, place);
        queries.fetch(work, round + 1);
      }
    }
  }
}

template <template <int, class> class Work, class... Fields>
void launch_units(const Attention& attention, int most_units, cudaStream_t stream,
                  Fields... fields) {
  with_kv_types(attention.kv, [&](auto head_size, auto element) {
    using Sized = Work<head_size(), decltype(element)>;
    const BlockShape shape = Sized::shape(device().hopper);
    const Grid grid = {dim3(std::min(most_units, shape.blocks * device().multiprocessors)),
                       shape.threads(), kSwizzleSpan + shape.stages * stage_bytes(head_size)};
    launch<tile_attention_kernel<head_size(), decltype(element), Sized>>(
        grid, stream, Sized{attention, fields...});
  });
}

template <template <int, class> class Work>
ItemLimits item_limits(const KvCache& kv) {
  BlockShape shape;
  with_kv_types(kv, [&](auto head_size, auto element) {
    shape = Work<head_size(), decltype(element)>::shape(device().hopper);
  });
  return {shape.groups * kGroupRows, shape.blocks * device().multiprocessors};
}

}  // namespace pelton::tiled
