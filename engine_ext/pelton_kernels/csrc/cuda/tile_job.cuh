// What a launch of tile_projection is to do, and the order of its tiles.
#pragma once

#include <algorithm>

#include "tma.cuh"

namespace pelton::tile {

constexpr int kGroupTokens = 64;
constexpr int kProducerThreads = 64;
constexpr int kMaxStages = 16;
constexpr int kNormPacks = 4;  // of x, per thread

// Wide tiles have one panel per stage, and shuffled rows so that their stores are wide too.
__host__ __device__ constexpr bool is_wide(int tile_outputs) { return tile_outputs >= 128; }

// Warpgroups that widen FP8 weights. Wide tiles leave the registers for only one.
__host__ __device__ constexpr int widening_groups(int tile_outputs) {
  return is_wide(tile_outputs) ? 1 : 2;
}

struct Job {
  CUtensorMap weight_map, x_map;
  Projection projection;
  Norm norm;
  TilePlan plan;
  int cluster_tokens, cluster_outputs;  // what a cluster covers at a time
  int normed_bytes;                     // they come before the ring
  int x_bytes;                          // of a stage; its weights follow
  int stage_bytes;
  int fp8_stage_bytes;  // that ring comes after the other
};

inline Job make_job(const Projection& projection, Norm norm, const TilePlan& plan) {
  const auto& [x, weight] = projection;
  const int inputs = weight.columns, outputs = weight.rows;
  const bool wide = is_wide(plan.tile_outputs);
  if (inputs % (plan.stage_panels * kPanelWidth) || outputs % 32 || plan.blocks % plan.cluster ||
      plan.tile_tokens > 2 * kGroupTokens || plan.stages < 2 || plan.stages > kMaxStages ||
      plan.fp8_stages > kMaxStages || !plan.fp8_stages != !weight.scales ||
      plan.stages_in_flight > (weight.scales ? plan.fp8_stages : plan.stages) ||
      plan.stage_panels % (wide ? 1 : plan.cluster) ||
      (wide && (plan.stage_panels > 1 || (weight.scales && plan.cluster > 1))) ||
      (norm.weight && (wide || plan.tile_tokens > 1 || inputs > kNormPacks * kGroupThreads * 8))) {
    throw std::runtime_error("tile_projection: the plan does not fit the shapes");
  }
  const auto aligned = [](int bytes) { return ceil_div(bytes, kSwizzleSpan) * kSwizzleSpan; };
  Job job = {.projection = projection, .norm = norm, .plan = plan};
  job.weight_map = wide ? shuffled_panel_map(weight, plan.tile_outputs / plan.cluster)
                        : panel_map(weight, plan.tile_outputs, plan.stage_panels);
  job.cluster_tokens = plan.tile_tokens * (wide ? plan.cluster : 1);
  job.cluster_outputs = plan.tile_outputs * (wide ? 1 : plan.cluster);
  if (norm.weight) {
    job.normed_bytes = aligned(inputs * sizeof(bf16));
  } else {
    const int box_panels = wide ? 1 : plan.stage_panels / plan.cluster;
    job.x_map = panel_map(x, plan.tile_tokens, box_panels);
    job.x_bytes = aligned(plan.stage_panels * plan.tile_tokens * kPanelRowBytes);
  }
  job.stage_bytes = job.x_bytes + plan.stage_panels * plan.tile_outputs * kPanelRowBytes;
  job.fp8_stage_bytes = (job.stage_bytes - job.x_bytes) / 2;
  // wgmma reads 64 rows of x even where there are fewer, and their sums are dropped.
  const int last_bytes = std::max(job.stage_bytes + plan.fp8_stages * job.fp8_stage_bytes,
                                  job.x_bytes + kGroupTokens * kPanelRowBytes);
  if (job.normed_bytes + (plan.stages - 1) * job.stage_bytes + last_bytes > plan.shared_bytes) {
    throw std::runtime_error("tile_projection: the ring does not fit its shared memory");
  }
  return job;
}

#if PELTON_HOPPER

constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that x stays in L2

struct Ring {
  Barriers weights_full, x_full, empty;
  Barriers fp8_full, fp8_empty;
  uint32_t buffers;
};

// Calls visit(first token, first output) for each of this block's tiles.
template <int kOutputs, class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  const TilePlan& plan = job.plan;
  const int rows = ceil_div(job.projection.x.rows, job.cluster_tokens);
  const int columns = ceil_div(job.projection.weight.rows, job.cluster_outputs);
  const int band_rows = kBandTokens / job.cluster_tokens, rank = blockIdx.x % plan.cluster;
#pragma unroll 1
  for (int i = blockIdx.x / plan.cluster; i < rows * columns; i += plan.blocks / plan.cluster) {
    int row = 0, column = i;
    if (rows > 1) {
      const int band_start = i / (band_rows * columns) * band_rows;
      const int within = i - band_start * columns, height = min(band_rows, rows - band_start);
      row = band_start + within % height;
      column = within / height;
    }
    visit(row * job.cluster_tokens + (is_wide(kOutputs) ? rank * plan.tile_tokens : 0),
          column * job.cluster_outputs + (is_wide(kOutputs) ? 0 : rank * kOutputs));
  }
}

#endif

}  // namespace pelton::tile
