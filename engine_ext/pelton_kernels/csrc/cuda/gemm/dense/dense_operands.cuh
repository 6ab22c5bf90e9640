// How the operands of dense_gemm_sm90 get into shared memory.
#pragma once

#include "common/row_math.cuh"
#include "gemm/dense/dense_job.cuh"

#if PELTON_HOPPER

namespace pelton::dense_sm90 {

// Returns where it stopped.
template <int kOutputs>
__device__ PipelineState produce_weights(const Job& job, const Pipeline& pipeline) {
  const DensePlan& plan = job.plan;
  const int panels = job.gemm.x.columns / kPanelWidth;
  const int rows_before = is_wide(kOutputs) ? cluster_rank(job.walk) * kOutputs / 2 : 0;
  const int panels_before = is_wide(kOutputs) ? 0 : cluster_rank(job.walk) * plan.stage_panels / 2;
  const int share = (panels_before * kOutputs + rows_before) * kPanelRowBytes;
  PipelineState place;
  Pace pace;
  for_each_tile<kOutputs>(job, [&](const Tile& tile) {
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += plan.stage_panels, place.advance(plan.stages)) {
      pace.wait_for_room(pipeline.weights_full, plan.stages, plan.stages_in_flight);
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      const Barrier full = pipeline.weights_full[place.stage];
      const uint32_t target = pipeline.buffers + job.x_bytes + place.stage * job.stage_bytes;
      full.arrive_expecting(job.stage_bytes - job.x_bytes);
      const Delivery to = {target + share, full, plan.cluster, job.walk.evicts_first};
      if constexpr (is_wide(kOutputs)) {
        load_shuffled_box(to, job.weight_map, tile.weight_row + rows_before, panel);
      } else {
        load_box(to, job.weight_map, tile.weight_row + rows_before, panel + panels_before);
      }
    }
  });
  return place;
}

template <int kOutputs>
__device__ void produce_x(const Job& job, const Pipeline& pipeline) {
  const DensePlan& plan = job.plan;
  const int panels = job.gemm.x.columns / kPanelWidth;
  const int panel_bytes = plan.tile_tokens * kPanelRowBytes;
  PipelineState place;
  prefetch_map(job.x_map);
  for_each_tile<kOutputs>(job, [&](const Tile& tile) {
    wait_for_inputs();
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += plan.stage_panels, place.advance(plan.stages)) {
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      pipeline.x_full[place.stage].arrive_expecting(plan.stage_panels * panel_bytes);
      load_box({pipeline.buffers + place.stage * job.stage_bytes, pipeline.x_full[place.stage]},
               job.x_map, tile.first_token, panel);
    }
  });
}

// By a whole warp, since TMA takes only rows that lie together.
template <int kOutputs>
__device__ void gather_x(const Job& job, const Pipeline& pipeline) {
  constexpr int kRowsAtOnce = 4, kTilesK = most_gathered(kOutputs) / kRowsAtOnce;
  const DensePlan& plan = job.plan;
  const Matrix& x = job.gemm.x;
  const int line = threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
  PipelineState place;
  for_each_tile<kOutputs>(job, [&](const Tile& tile) {
    const int rows = tile.end_token - tile.first_token - line;
    uint32_t offsets[kTilesK];  // in pieces
#pragma unroll
    for (int i = 0; i < kTilesK; ++i) {
      const int* source = job.gemm.groups.sources + tile.first_token + line + i * kRowsAtOnce;
      offsets[i] = i * kRowsAtOnce < rows ? __ldcg(source) * (x.columns / 8) : 0;
    }
    const Pack* source = reinterpret_cast<const Pack*>(x.data) + piece;
#pragma unroll 1
    for (int column = 0; column < x.columns;
         column += plan.stage_panels * kPanelWidth, place.advance(plan.stages)) {
      uint32_t target =
          pipeline.buffers + place.stage * job.stage_bytes + line * kPanelRowBytes + piece * 16;
      pipeline.empty[place.stage].wait(place.lap ^ 1);
#pragma unroll 1
      for (int panel = 0; panel < plan.stage_panels; ++panel) {
        const uint32_t targets[] = {swizzle(target),
                                    swizzle(target + kRowsAtOnce * kPanelRowBytes)};
#pragma unroll
        for (int i = 0; i < kTilesK; ++i) {
          if (i * kRowsAtOnce < rows)
            copy_async(targets[i % 2] + i / 2 * kSwizzleSpan, source + offsets[i]);
        }
        target += plan.tile_tokens * kPanelRowBytes;
        source += kPanelWidth / 8;
      }
      pipeline.x_full[place.stage].arrive_after_copies();
    }
  });
  commit_copies();
  wait_for_copies<0>();
}

__device__ inline void sync_group(int group) {
  if (group == 0) {
    asm volatile("bar.sync 1, %0;" ::"n"(kGroupThreads) : "memory");
  } else {
    asm volatile("bar.sync 2, %0;" ::"n"(kGroupThreads) : "memory");
  }
}

// Leaves rms_norm(x) at `normed` as panels of one row, by one warpgroup.
__device__ inline void norm_into_shared(const Job& job, uint32_t normed) {
  __shared__ float chunk_sums[kNormPacks * kGroupThreads / 32];
  const int inputs = job.gemm.x.columns;
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i) {
      const int column = (i * kGroupThreads + threadIdx.x) * 8;
      if (column < inputs) visit(i, column);
    }
  };
  const auto slot = [&](int column) -> Pack& {
    return *shared_pointer<Pack>(swizzle(normed + column * sizeof(bf16)));
  };
  Pack values[kNormPacks] = {};
  for_each_pack([&](int, int column) { slot(column) = load_pack(job.norm.weight + column); });
  wait_for_inputs();
  for_each_pack([&](int i, int column) { values[i] = load_pack(job.gemm.x.data + column); });
#pragma unroll
  for (int i = 0; i < kNormPacks; ++i) {
    chunk_sums[(i * kGroupThreads + threadIdx.x) / 32] = sum_chunk_squares(values[i]);
  }
  sync_group(0);
  float squares = 0;
#pragma unroll
  for (float sum : chunk_sums) squares = __fadd_rn(squares, sum);
  const float scale = inverse_rms(squares, inputs, job.norm);
  for_each_pack(
      [&](int i, int column) { slot(column) = normalize(values[i], scale, slot(column)); });
  fence_async_proxy();
  sync_group(0);
}

}  // namespace pelton::dense_sm90

#endif
