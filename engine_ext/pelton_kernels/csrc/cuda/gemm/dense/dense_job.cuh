// What a launch of dense_gemm_sm90 is to do.
#pragma once

#include <algorithm>

#include "gemm/tile_scheduler.cuh"

namespace pelton::dense_sm90 {

constexpr int kGroupTokens = 64;
constexpr int kProducerThreads = 64;
constexpr int kNormPacks = 4;  // of x, per thread

// Wide tiles have one panel per stage, and shuffled rows so that their stores are wide too.
__host__ __device__ constexpr bool is_wide(int tile_outputs) { return tile_outputs >= 128; }

// Rows of a tile whose sources one warp has the registers for.
__host__ __device__ constexpr int most_gathered(int tile_outputs) {
  return is_wide(tile_outputs) ? 2 * kGroupTokens : kGroupTokens / 2;
}

struct Job {
  CUtensorMap weight_map, x_map;
  DenseGemm gemm;
  Norm norm;
  DensePlan plan;
  Walk walk;
  bool shares_x;
  KvPrefetch kv_prefetch;
  int normed_bytes;  // they come before the pipeline
  int x_bytes;       // of a stage; its weights follow
  int stage_bytes;
};

inline Job make_job(const DenseGemm& gemm, Norm norm, const DensePlan& plan, const Output& output) {
  const auto& [x, weight, outputs, groups] = gemm;
  const int inputs = weight.columns;
  const bool wide = is_wide(plan.tile_outputs);
  // The blocks of a cluster split a wide tile's weights by rows, and a narrow one's by panels.
  const bool splits = wide ? plan.stage_panels == 1 : plan.stage_panels % plan.cluster == 0;
  if (inputs % (plan.stage_panels * kPanelWidth) || outputs % 32 || !splits ||
      plan.tile_tokens > 2 * kGroupTokens || plan.stages < 2 || plan.stages > kMaxStages ||
      plan.stages_in_flight > plan.stages || norm.float_weight ||
      (groups.sources && plan.tile_tokens > most_gathered(plan.tile_outputs)) ||
      (norm.weight && (wide || plan.tile_tokens > 1 || inputs > kNormPacks * kGroupThreads * 8))) {
    throw std::runtime_error("dense_gemm_sm90: the plan does not fit the shapes");
  }
  const auto aligned = [](int bytes) { return ceil_div(bytes, kSwizzleSpan) * kSwizzleSpan; };
  Job job = {.gemm = gemm, .norm = norm, .plan = plan};
  job.shares_x = output.shares_x;
  job.kv_prefetch = output.kv_prefetch;
  job.weight_map = wide ? shuffled_panel_map(weight, plan.tile_outputs / plan.cluster)
                        : panel_map(weight, plan.tile_outputs, plan.stage_panels / plan.cluster);
  job.walk =
      Walk::over(x, groups, plan.tile_tokens * plan.cluster, ceil_div(outputs, plan.tile_outputs),
                 plan.cluster, device().multiprocessors / plan.cluster);
  if (norm.weight) {
    job.normed_bytes = aligned(inputs * sizeof(bf16));
  } else {
    job.x_map = panel_map(x, plan.tile_tokens, plan.stage_panels);
    job.x_bytes = aligned(plan.stage_panels * plan.tile_tokens * kPanelRowBytes);
  }
  job.stage_bytes = job.x_bytes + plan.stage_panels * plan.tile_outputs * kPanelRowBytes;
  // wgmma reads 64 rows of x even where there are fewer, and their sums are dropped.
  const int last_bytes = std::max(job.stage_bytes, job.x_bytes + kGroupTokens * kPanelRowBytes);
  if (job.normed_bytes + (plan.stages - 1) * job.stage_bytes + last_bytes > plan.shared_bytes) {
    throw std::runtime_error("dense_gemm_sm90: the pipeline does not fit its shared memory");
  }
  return job;
}

#if PELTON_HOPPER

// A block's part of what its cluster covers.
struct Tile {
  int first_token, end_token;
  int output;
  int weight_row;  // of that output
};

// Calls visit(tile) for each of this block's tiles.
template <int kOutputs, bool kWholeWarps = false, class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  const DensePlan& plan = job.plan;
  for_each_stop<kWholeWarps>(job.walk, [&](const Stop& stop) {
    // With few tokens, each block leaves a warpgroup idle, and is done sooner.
    const bool is_few = stop.tokens <= plan.cluster * kGroupTokens;
    const int share = is_few ? min(plan.tile_tokens, kGroupTokens) : plan.tile_tokens;
    const int skipped = cluster_rank(job.walk) * share, output = stop.column * kOutputs;
    visit(Tile{stop.first_token + skipped, stop.first_token + min(stop.tokens, skipped + share),
               output, stop.expert * job.gemm.outputs + output});
  });
}

#endif

}  // namespace pelton::dense_sm90
