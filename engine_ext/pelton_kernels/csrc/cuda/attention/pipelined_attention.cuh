// A block of tile_attention on Hopper. One warpgroup copies tiles into a pipeline, and the others
// keep the tensor cores busy with one tile while they work out the softmax of the next.
#pragma once

#include "attention/attention_units.cuh"
#include "common/tma.cuh"

namespace pelton::tiled::pipelined {

__host__ __device__ constexpr int stage_bytes(int head_size) {
  return tile_panels(head_size) * kKvPanelBytes;
}

// The queries of a head with several slices lie after the pipeline, for want of registers.
__host__ __device__ constexpr int shared_bytes(int head_size, BlockShape shape) {
  return shape.stages * stage_bytes(head_size) +
         (head_slices(head_size) > 1 ? query_bytes(head_size, shape.groups) : 0);
}

template <int kHeadSize, class Work>
struct Shape {
  static constexpr BlockShape kBlock = Work::shape(PELTON_HOPPER);
  static constexpr int kKeyBytes = head_panels(kHeadSize) * kKvPanelBytes;
  static constexpr int kStageBytes = stage_bytes(kHeadSize);
  static constexpr int kStages = kBlock.stages, kGroups = kBlock.groups;
};

struct Pipeline {
  Barriers full, empty;
  uint32_t buffers;
};

// Both kinds of queries are fetched a unit ahead, and arranged as it starts.
template <int kHeadSize>
class HeldQueries {
 public:
  __device__ explicit HeldQueries(uint32_t) {}

  template <class Work>
  __device__ void fetch(const Work& work, int round) {
    fetched_ = {};  // so that its registers are free until here
    if (has_unit(work, round)) fetched_.fetch(work, unit_of(work, round));
  }

  __device__ void arrange() { fetched_.arrange(fragments_); }

  __device__ void start_scores(Sums& scores, uint32_t keys) const {
    begin_mmas();
    tiled::start_scores<kHeadSize>(scores, fragments_, keys);
  }

 private:
  Queries<kHeadSize> fetched_;
  Fragment fragments_[4 * head_panels(kHeadSize)] = {};
};

template <int kHeadSize>
class PanelQueries {
 public:
  __device__ explicit PanelQueries(uint32_t memory)
      : panels_(uniform(memory + query_bytes(kHeadSize, threadIdx.x / kGroupThreads - 1))) {}

  // A warp copies its own 16 rows, one at a time.
  template <class Work>
  __device__ void fetch(const Work& work, int round) const {
    static_assert(kHeadSize == 32 * 8);
    if (!has_unit(work, round)) return;
    const Unit unit = unit_of(work, round);
    const int lane = threadIdx.x % 32, first_row = threadIdx.x % kGroupThreads / 32 * 16;
    const int pair = thread_pair<kHeadSize>(unit) - lane / 4 + lane % 16;
    const int own = (query_of(work, unit, pair) - work.attention.q) / kHeadSize;
    sync_group();
#pragma unroll 4
    for (int row = 0; row < 16; ++row) {
      const uint32_t place = swizzle((first_row + row) * kPanelRowBytes + lane % 8 * 16);
      const int64_t head = __shfl_sync(kAllLanes, own, row);
      copy_async(panels_ + lane / 8 * kPanelBytes + place,
                 work.attention.q + head * kHeadSize + lane * 8);
    }
    commit_copies();
  }

  __device__ void arrange() const {
    wait_for_copies<0>();
    fence_async_proxy();
    sync_group();
  }

  __device__ void start_scores(Sums& scores, uint32_t keys) const {
#if PELTON_HOPPER
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const int offset = step / 4 * kPanelBytes + step % 4 * 32;
      wgmma(scores, Operand(panels_) + offset, Operand(keys) + offset, step > 0);
    }
    commit_mmas();
#endif
  }

 private:
  static constexpr int kPanelBytes = kGroupRows * kPanelRowBytes;
  static_assert(kPanelBytes == kKvPanelBytes);

  __device__ static void sync_group() {
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / kGroupThreads), "n"(kGroupThreads)
                 : "memory");
  }

  uint32_t panels_;
};

template <int kHeadSize>
using GroupQueries = std::conditional_t<head_slices(kHeadSize) == 1, HeldQueries<kHeadSize>,
                                        PanelQueries<kHeadSize>>;

// For a whole warp.
__device__ inline void arrive_after_stores(Barrier full) {
  fence_async_proxy();
  __syncwarp();
  if (threadIdx.x % 32 == 0) full.arrive();
}

template <int kHeadSize, class Work>
__device__ void dequantize_stage(const Work& work, const Unit& unit, int tile, uint32_t target,
                                 Barrier empty, int empty_lap, Barrier full) {
  const fp8* pages[kTilePages];
  find_pages(work, unit, tile, pages);
  constexpr int kFirst =
      head_slices(kHeadSize) > 1 ? head_panels(kHeadSize) : tile_panels(kHeadSize);
  const Fp8Panels<kHeadSize, kFirst> panels(unit, tile, 0, pages);
  empty.wait(empty_lap);
  panels.dequantize_into(target);
  if constexpr (kFirst < tile_panels(kHeadSize)) {
    const int values = cached_panel<kHeadSize>(kFirst, unit.slice);
    Fp8Panels<kHeadSize, slice_panels(kHeadSize)>(unit, tile, values, pages)
        .dequantize_into(target + kFirst * kKvPanelBytes);
  }
  arrive_after_stores(full);
}

// Each warp has TMA load one page. The page that holds the last key may hold anything after it, so
// there the threads copy, and put zeros in its place.
template <int kHeadSize, class Work>
__device__ void fill_stage(const Work& work, const CUtensorMap& lines, const Unit& unit, int tile,
                           uint32_t target, Barrier empty, int empty_lap, Barrier full) {
#if PELTON_HOPPER
  constexpr int kPanels = head_panels(kHeadSize), kPageBytes = kKvPanelBytes / kTilePages;
  const int warp = uniform(threadIdx.x / 32), first_key = tile * kTileKeys + warp * kPageTokens;
  const KeyLayout layout = work.layout();
  const PagePlace page = work.find_page(unit, tile * kTilePages + warp);
  const int first_line = uniform(page.line);
  const int keys = unit.last_key + 1 - first_key;
  const auto for_each_panel = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < tile_panels(kHeadSize); ++i) {
      const int panel = cached_panel<kHeadSize>(i, unit.slice);
      visit(target + i * kKvPanelBytes + warp * kPageBytes, panel / kPanels,
            panel % kPanels * kPanelWidth);
    }
  };
  empty.wait(empty_lap);
  if (keys > 0 && keys < kPageTokens) {
    for_each_panel([&](uint32_t place, int is_value, int first_column) {
      const int column = first_column + threadIdx.x % 8 * 8;
      const bf16* source =
          page_start(work, {first_line + is_value * layout.values_line,
                            page.column + is_value * layout.values_column + column});
#pragma unroll 1
      for (int key = threadIdx.x % 32 / 8; key < kPageTokens; key += 4) {
        copy_async(swizzle(place + key * kPanelRowBytes + threadIdx.x % 8 * 16),
                   source + key * layout.line_width, key < keys && column < layout.head_size);
      }
    });
    commit_copies();
    wait_for_copies<0>();
    arrive_after_stores(full);
  } else if (elect_one()) {
    full.arrive_expecting(tile_panels(kHeadSize) * kPageBytes);
    for_each_panel([&](uint32_t place, int is_value, int column) {
      load_lines({place, full, 1, Work::kReadsOldKeys}, lines,
                 keys > 0 ? first_line + is_value * layout.values_line : -kPageTokens,
                 page.column + is_value * layout.values_column + column);
    });
  }
  __syncwarp();
#endif
}

template <int kHeadSize, class Element, class Work>
__device__ void produce(const Work& work, const CUtensorMap& lines, const Unit& unit,
                        const Pipeline& pipeline, PipelineState& place) {
  using S = Shape<kHeadSize, Work>;
  for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
    const uint32_t target = pipeline.buffers + place.stage * S::kStageBytes;
    const Barrier empty = pipeline.empty[place.stage], full = pipeline.full[place.stage];
    if constexpr (std::is_same_v<Element, fp8>) {
      dequantize_stage<kHeadSize>(work, unit, tile, target, empty, place.lap ^ 1, full);
    } else {
      fill_stage<kHeadSize>(work, lines, unit, tile, target, empty, place.lap ^ 1, full);
    }
    place.advance(S::kStages);
  }
}

__device__ inline void release_stage(const Pipeline& pipeline, int stage) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) pipeline.empty[stage].arrive();
}

// For a warpgroup that has none of the unit's pairs.
template <int kStages>
__device__ void pass(const Unit& unit, const Pipeline& pipeline, PipelineState& place) {
  for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
    pipeline.full[place.stage].wait_watched(place.lap);
    release_stage(pipeline, place.stage);
    place.advance(kStages);
  }
}

// Fetches the next round's queries once it has no more use for these.
template <int kHeadSize, class Work>
__device__ void consume(const Work& work, int round, const Unit& unit,
                        GroupQueries<kHeadSize>& queries, const Pipeline& pipeline,
                        PipelineState& place) {
  using S = Shape<kHeadSize, Work>;
  typename Work::Rows rows(work, unit);
  constexpr int kPanels = slice_panels(kHeadSize);
  Fragment weights[4];
  Sums scores, out[kPanels] = {};
  Softmax softmax[2];
  float factors[2];
  const auto wait_for_tile = [&](PipelineState at) {
    pipeline.full[at.stage].wait_watched(at.lap);
  };
  // The tile after the one at `place`, which is ready when this returns.
  const auto following = [&](int tile) {
    const int next = unit.after(tile);
    PipelineState ahead = place;
    ahead.advance(S::kStages);
    if (next >= 0) wait_for_tile(ahead);
    return next;
  };
  const auto weigh_tile = [&](int tile) {
    pin(scores);
    rows.mask(scores, tile);
    factors[0] = weigh(scores, 0, work.scale(), softmax[0]);
    factors[1] = weigh(scores, 1, work.scale(), softmax[1]);
    pin(scores);
  };
  const auto release = [&](int stage) {
    wait_for_mmas<0>();
#pragma unroll
    for (Sums& panel : out) pin(panel);
    release_stage(pipeline, stage);
  };

  queries.arrange();
  wait_for_tile(place);
  queries.start_scores(scores, pipeline.buffers + place.stage * S::kStageBytes);
  wait_for_mmas<0>();
  weigh_tile(unit.first_tile);

  // Each tile's softmax runs while the tensor cores multiply the values of the tile before it.
  int subsplit = unit.first_tile;
  for (int tile = following(unit.first_tile);;) {
    round_weights(weights, scores, 0);
    round_weights(weights, scores, 1);
    const int stage = place.stage;
    const uint32_t values = pipeline.buffers + stage * S::kStageBytes + S::kKeyBytes;
    place.advance(S::kStages);
    if (tile < 0) {
      begin_mmas();
      start_output(out, weights, values);
      queries.fetch(work, round + 1);
      release(stage);
      break;
    }
    queries.start_scores(scores, pipeline.buffers + place.stage * S::kStageBytes);
    start_output(out, weights, values);
    const int current = tile;
    const bool new_subsplit = unit.starts_subsplit(tile);
    const Softmax before[2] = {softmax[0], softmax[1]};
    if (new_subsplit) softmax[0] = softmax[1] = {};
    wait_for_mmas<1>();
    weigh_tile(tile);
    tile = following(tile);  // its branch keeps ptxas from hoisting the next wait over the softmax
    release(stage);
    if (new_subsplit) {
      rows.end_subsplit(subsplit, before, out);
      subsplit = current;
#pragma unroll
      for (Sums& panel : out) clear(panel), pin(panel);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) rescale(out[i / 2], i % 2, factors[i % 2]);
    }
  }
  rows.end_subsplit(subsplit, softmax, out);
  rows.finish(work, unit_of(work, round));  // read again, since the loop has no registers to spare
}

template <int kHeadSize, class Element, class Work>
__device__ void run_block(const Work& work, const CUtensorMap& lines) {
  using S = Shape<kHeadSize, Work>;
  __shared__ uint64_t barriers[2][S::kStages];
  const Pipeline pipeline = {Barriers(barriers[0]), Barriers(barriers[1]), dynamic_shared_memory()};
  let_next_kernel_start();
  if (threadIdx.x < S::kStages) {
    pipeline.full[threadIdx.x].init(kGroupThreads / 32);
    pipeline.empty[threadIdx.x].init(S::kGroups * kGroupThreads / 32);
    fence_async_proxy();
  }
  __syncthreads();
  PipelineState place;
  if (threadIdx.x < kGroupThreads) {
    shrink_registers<S::kBlock.copying_registers>();
    if (!Work::kReadsOldKeys) wait_for_inputs();
    for (int round = 0; has_unit(work, round); ++round) {
      produce<kHeadSize, Element>(work, lines, unit_of(work, round), pipeline, place);
    }
    // So that every wait of the others is watched.
    wait_until_empty(pipeline.empty, S::kStages, place);
  } else {
    grow_registers<S::kBlock.computing_registers>();
    GroupQueries<kHeadSize> queries(pipeline.buffers + S::kStages * S::kStageBytes);
    wait_for_inputs();
    queries.fetch(work, 0);
    for (int round = 0; has_unit(work, round); ++round) {
      const Unit unit = unit_of(work, round);
      if (unit.first_pair + uniform(threadIdx.x / kGroupThreads - 1) * kGroupRows < unit.end_pair) {
        consume<kHeadSize>(work, round, unit, queries, pipeline, place);
      } else {
        pass<S::kStages>(unit, pipeline, place);
        queries.fetch(work, round + 1);
      }
    }
  }
}

}  // namespace pelton::tiled::pipelined
