// A block of tile_attention on Hopper. One warpgroup copies tiles into a ring, and the others keep
// the tensor cores busy with one tile while they work out the softmax of the next.
#pragma once

#include "attention_units.cuh"

namespace pelton::tiled::pipelined {

__host__ __device__ constexpr int stage_bytes(int head_size) {
  return tile_panels(head_size) * kKvPanelBytes;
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

template <int kHeadSize, class Work>
__device__ void fetch_queries(Queries<kHeadSize>& queries, const Work& work, int round) {
  queries = {};  // so that its registers are free until here
  if (has_unit(work, round)) queries.fetch(work, unit_of(work, round));
}

template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const fp8* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  const Fp8Panels<kHeadSize, tile_panels(kHeadSize)> panels(unit, tile, 0, pages);
  empty.wait(empty_lap);
  panels.widen_into(target);
  fence_async_proxy();
  full.arrive();
}

template <int kHeadSize>
__device__ void fill_stage(const Unit& unit, int tile, const bf16* (&pages)[kTilePages],
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
  empty.wait(empty_lap);
#pragma unroll
  for (int panel = 0; panel < tile_panels(kHeadSize); ++panel) {
    copy_kv_panel<kHeadSize, kGroupThreads>(target + panel * kKvPanelBytes, tile, panel,
                                            unit.last_key, [&](int i) { return pages[i]; });
  }
  full.arrive_after_copies();
}

template <int kHeadSize, class Element, class Work>
__device__ void produce(const Work& work, const Unit& unit, const Ring& ring, RingCursor& place) {
  using S = Shape<kHeadSize, Work>;
  for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
    const Element* pages[kTilePages];
    find_pages<kHeadSize>(work.attention, unit, tile, pages);
    fill_stage<kHeadSize>(unit, tile, pages, ring.buffers + place.stage * S::kStageBytes,
                          ring.empty[place.stage], place.lap ^ 1, ring.full[place.stage]);
    place.advance(S::kStages);
  }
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
      fetch_queries(queries, work, round + 1);
      release(stage);
      break;
    }
    begin_products();
    start_scores<kHeadSize>(scores, q, ring.buffers + place.stage * S::kStageBytes);
    start_output(out, weights, values);
    const int current = tile;
    const bool new_strand = unit.starts_strand(tile);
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
__device__ void run_block(const Work& work) {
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
    fetch_queries(queries, work, 0);
    for (int round = 0; has_unit(work, round); ++round) {
      const Unit unit = unit_of(work, round);
      if (unit.first_pair + uniform(threadIdx.x / kGroupThreads - 1) * kGroupRows < unit.end_pair) {
        consume<kHeadSize>(work, round, unit, queries, ring, place);
      } else {
        pass<S::kStages>(unit, ring, place);
        fetch_queries(queries, work, round + 1);
      }
    }
  }
}

}  // namespace pelton::tiled::pipelined
