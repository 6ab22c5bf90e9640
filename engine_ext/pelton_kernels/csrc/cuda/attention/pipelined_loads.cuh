// The pipeline of a block of tile_attention on Hopper, and the warpgroup that fills it.
#pragma once

#include "attention/attention_units.cuh"
#include "common/tma.cuh"

namespace pelton::tiled::pipelined {

// A stage holds a tile's keys, or its values.
__host__ __device__ constexpr int stage_bytes(int head_size) {
  return head_panels(head_size) * kKvPanelBytes;
}

#if PELTON_HOPPER

struct Stage {
  uint32_t buffer;
  Operand panels;
  Barrier full, empty;
  int lap;

  __device__ void wait_until_empty() const { empty.wait(lap ^ 1); }

  __device__ void release() const {
    if (elect_one()) empty.arrive();
  }
};

// One warpgroup's way through the stages.
template <class Work>
class Pipeline {
 public:
  static constexpr int kStages = Work::shape(true).stages;

  // The barriers for full stages come first.
  __device__ Pipeline(Barriers barriers, uint32_t buffers)
      : barriers_(barriers), buffers_(buffers), panels_(panels_at(buffers).settled()) {}

  __device__ Stage take() {
    const auto [stage, lap] = place_;
    const uint32_t offset = stage * stage_bytes(Work::kHeadSize);
    place_.advance(kStages);
    return {buffers_ + offset, panels_ + offset, barriers_[stage], barriers_[kStages + stage], lap};
  }

  __device__ Stage take_full() {
    const Stage stage = take();
    stage.full.wait_watched(stage.lap);
    return stage;
  }

 private:
  Barriers barriers_;
  uint32_t buffers_;
  Operand panels_;
  PipelineState place_;
};

// For a whole warp.
__device__ inline void arrive_after_stores(Barrier full) {
  fence_async_proxy();
  __syncwarp();
  if (threadIdx.x % 32 == 0) full.arrive();
}

template <class Work>
__device__ void dequantize_stage(const Work& work, const Unit& unit, int tile, bool is_values,
                                 const Stage& stage) {
  constexpr int kPanels = head_panels(Work::kHeadSize);
  const fp8* pages[kTilePages];
  find_pages(work, unit, tile, pages);
  const Fp8Panels<Work::kHeadSize, kPanels> panels(unit, tile, is_values * kPanels, pages);
  stage.wait_until_empty();
  panels.dequantize_into(stage.buffer);
  arrive_after_stores(stage.full);
}

// Each warp has TMA load one page. The page that holds the last key may hold anything after it, so
// there the threads copy, and put zeros in its place.
template <class Work>
__device__ void fill_stage(const Work& work, const CUtensorMap& lines, const Unit& unit, int tile,
                           bool is_values, const Stage& stage) {
  constexpr int kPanels = head_panels(Work::kHeadSize), kPageBytes = kKvPanelBytes / kTilePages;
  const int warp = uniform(threadIdx.x / 32);
  const int keys = unit.last_key + 1 - tile * kTileKeys - warp * kPageTokens;
  const KeyLayout layout = work.layout();
  const PagePlace page = work.find_page(unit, tile * kTilePages + warp);
  const int line = uniform(page.line) + is_values * layout.values_line;
  const int first_column = page.column + is_values * layout.values_column;
  const uint32_t target = stage.buffer + warp * kPageBytes;
  stage.wait_until_empty();
  if (keys > 0 && keys < kPageTokens) {
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < kPanels * kPageTokens * 8; i += 32) {
      const int panel = i / (kPageTokens * 8), key = i / 8 % kPageTokens;
      const int column = panel * kPanelWidth + i % 8 * 8;
      copy_async(swizzle(target + panel * kKvPanelBytes + key * kPanelRowBytes + i % 8 * 16),
                 page_start(work, {line + key, first_column + column}),
                 key < keys && column < layout.head_size);
    }
    commit_copies();
    wait_for_copies<0>();
    arrive_after_stores(stage.full);
  } else if (elect_one()) {
    stage.full.arrive_expecting(kPanels * kPageBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      load_lines({target + panel * kKvPanelBytes, stage.full, 1, work.reads_old_keys()}, lines,
                 keys > 0 ? line : -kPageTokens, first_column + panel * kPanelWidth);
    }
  }
  __syncwarp();
}

template <class Work>
__device__ void produce(const Work& work, const CUtensorMap& lines, Pipeline<Work> pipeline) {
  if (!work.reads_old_keys()) wait_for_inputs();
  for (int round = 0; has_unit(work, round); ++round) {
    const Unit unit = unit_of(work, round);
    for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
#pragma unroll
      for (int is_values = 0; is_values < 2; ++is_values) {
        if constexpr (std::is_same_v<typename Work::Element, fp8>) {
          dequantize_stage(work, unit, tile, is_values, pipeline.take());
        } else {
          fill_stage(work, lines, unit, tile, is_values, pipeline.take());
        }
      }
    }
  }
  // So that every wait of the others is watched.
#pragma unroll 1
  for (int i = 0; i < pipeline.kStages; ++i) pipeline.take().wait_until_empty();
}

#endif

}  // namespace pelton::tiled::pipelined
