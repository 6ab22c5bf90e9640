// A block of tile_attention for the portable path and for heads of 512. With no warpgroup that only
// copies, each thread may have 255 registers, and its queries wait in shared memory. All threads
// fill a pipeline together, two panels to a stage.
#pragma once

#include "attention/attention_units.cuh"

namespace pelton::tiled::lockstep {

constexpr int kStagePanels = 2;
constexpr int kStageBytes = kStagePanels * kKvPanelBytes;

__host__ __device__ constexpr BlockShape shape(int head_size, bool hopper) {
  const int room = (hopper ? 224 : 96) << 10;  // the most that fits on sm_90, and on sm_86
  const int groups = query_bytes(head_size, 2) < room ? 2 : 1;
  const int stages = (room - query_bytes(head_size, groups)) / kStageBytes;
  return {groups, stages < 6 ? stages : 6, 1};
}

// Unlike __syncthreads, warps may meet at it from different places in the code.
__device__ inline void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Brings a unit's panels into the pipeline, in the order of their use.
template <class Work>
class PanelStream {
  using Element = typename Work::Element;
  static constexpr int kHeadSize = Work::kHeadSize;

 public:
  __device__ PanelStream(const Work& work, const Unit& unit, uint32_t pipeline)
      : work_(work), unit_(unit), pipeline_(pipeline), tile_(unit.first_tile) {
#pragma unroll 1
    for (int stage = 0; stage < kShape.stages - 1; ++stage) fill(stage);
  }

  // Every thread must be done with the stage that the call before gave.
  __device__ uint32_t next_stage() {
    wait_for_copies<kShape.stages - 2>();
    fence_async_proxy();
    sync_block();
    const int stage = place_.stage;
    fill(stage ? stage - 1 : kShape.stages - 1);
    place_.advance(kShape.stages);
    return pipeline_ + stage * kStageBytes;
  }

 private:
  static constexpr BlockShape kShape = shape(kHeadSize, PELTON_HOPPER);

  __device__ void fill(int stage) {
    if (tile_ >= 0) {
      const Element* pages[kTilePages];
      find_pages(work_, unit_, tile_, pages);
#pragma unroll 1
      for (int i = threadIdx.x / kGroupThreads; i < kStagePanels; i += kShape.groups) {
        const uint32_t target = pipeline_ + stage * kStageBytes + i * kKvPanelBytes;
        const int panel = cached_panel<kHeadSize>(panel_ + i, unit_.slice);
        if constexpr (std::is_same_v<Element, fp8>) {
          Fp8Panels<kHeadSize, 1>(unit_, tile_, panel, pages).dequantize_into(target);
        } else {
          copy_kv_panel<kHeadSize, kGroupThreads, copy_async>(
              target, work_.layout(), tile_, panel, unit_.last_key,
              [&](int page) { return pages[page]; });
        }
      }
      panel_ = (panel_ + kStagePanels) % tile_panels(kHeadSize);
      if (panel_ == 0) tile_ = unit_.after(tile_);
    }
    commit_copies();
  }

  const Work& work_;
  const Unit& unit_;
  uint32_t pipeline_;
  int tile_, panel_ = 0;  // to copy next
  PipelineState place_;
};

// Each thread keeps its own fragments, so no other has to wait for them.
template <int kHeadSize>
class StoredQueries {
 public:
  static constexpr int kColumns = slice_size(kHeadSize), kSteps = 4 * slice_panels(kHeadSize);

  template <class Work>
  __device__ StoredQueries(const Work& work, const Unit& unit, uint32_t memory)
      : own_(shared_pointer<Pack>(memory) + threadIdx.x) {
#pragma unroll 1
    for (int part = 0; part < head_slices(kHeadSize); ++part) {
      Queries<kColumns> queries;
      Fragment q[kSteps] = {};
      queries.fetch(work, unit, part * kColumns);
      queries.arrange(q);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) slot(part, i) = {{q[i][0], q[i][1], q[i][2], q[i][3]}};
    }
  }

  __device__ void load(Fragment (&q)[kSteps], int part) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const Pack stored = slot(part, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) q[i][j] = stored.pairs[j];
    }
  }

 private:
  __device__ Pack& slot(int part, int step) const {
    constexpr int kThreads = shape(kHeadSize, PELTON_HOPPER).threads();
    return own_[(part * kSteps + step) * kThreads];
  }

  Pack* own_;
};

template <int kHeadSize, class Work>
__device__ void attend(const Work& work, const Unit& unit, uint32_t memory) {
  constexpr int kPanels = slice_panels(kHeadSize);
  constexpr int kPipelineStart = query_bytes(kHeadSize, shape(kHeadSize, PELTON_HOPPER).groups);
  PanelStream<Work> stream(work, unit, memory + kPipelineStart);
  if (unit.first_pair + uniform(threadIdx.x / kGroupThreads) * kGroupRows >= unit.end_pair) {
    for (int tile = unit.first_tile; tile >= 0; tile = unit.after(tile)) {
#pragma unroll 1
      for (int i = 0; i < tile_panels(kHeadSize) / kStagePanels; ++i) stream.next_stage();
    }
    return;
  }
  const StoredQueries<kHeadSize> queries(work, unit, memory);
  typename Work::Rows rows(work, unit, 0);
  for (int tile = unit.first_tile; tile >= 0;) {
    const int subsplit = tile;
    Sums out[kPanels] = {};
    Softmax softmax[2];
    do {
      Sums scores = {};
      uint32_t stage;
#pragma unroll 1
      for (int part = 0; part < head_slices(kHeadSize); ++part) {
        Fragment q[4 * kPanels];
        stage = stream.next_stage();
        queries.load(q, part);
        begin_mmas();
        start_scores<slice_size(kHeadSize)>(scores, q, panels_at(stage), /*adds=*/true);
        wait_for_mmas<0>();
        pin(scores);
      }
      rows.mask(scores, tile);
      Fragment weights[4];
      weigh(weights, scores, work.scale(), softmax, tile == subsplit || unit.follows_peak(tile),
            [&](int half, float factor) { rescale(out, half, factor); });
      const uint32_t values = kPanels < kStagePanels ? stage + kKvPanelBytes : stream.next_stage();
      begin_mmas();
      start_output(out, weights, panels_at(values));
      wait_for_mmas<0>();
#pragma unroll
      for (Sums& panel : out) pin(panel);
      tile = unit.after(tile);
    } while (tile >= 0 && !unit.starts_subsplit(tile));
    rows.end_subsplit(subsplit, softmax, out);
  }
  rows.finish(work, unit);
}

template <int kHeadSize, class Work>
__device__ void run_block(const Work& work) {
  wait_for_inputs();
  for (int round = 0; has_unit(work, round); ++round) {
    attend<kHeadSize>(work, unit_of(work, round), dynamic_shared_memory());
    __syncthreads();
  }
}

}  // namespace pelton::tiled::lockstep
