// What a launch of quant_gemm_sm90 is to do, and how its operands get into shared memory.
#pragma once

#include <algorithm>

#include "gemm/quant/quant_layout.cuh"
#include "gemm/quant/staged_row.cuh"
#include "gemm/tile_scheduler.cuh"

namespace pelton::quant_sm90 {

using namespace quant;

constexpr int kTileK = kFp8PanelInputs;
constexpr int kHalvedOutputs = 32;  // of a tile whose warps take half a strip each
constexpr int kMostWarps = 8;       // that multiply

// Shared memory has a staged row, the pipeline, and each warp's scales for x. A stage has panels of
// x, then each strip's pieces, then each strip's records.
struct Job {
  CUtensorMap piece_map, record_map, x_map;
  QuantGemm gemm;
  int tile_tokens, tile_outputs;
  Walk walk;
  int k_tiles, stage_k_tiles, stages, stages_in_flight;
  int staged_bytes;  // 0 unless the kernel prepares its one row of x itself
  int k_tile_panels, x_bytes, strip_piece_bytes, records_at, strip_record_bytes, stage_bytes;
  uint32_t per_group;  // 2^32 / the group's inputs, rounded up
};

// The most groups that a stage's inputs belong to.
inline int stage_groups(const QuantMatrix& weight, int inputs) {
  const bool aligned = inputs % weight.group == 0 || weight.group % inputs == 0;
  return std::min(weight.groups, ceil_div(inputs, weight.group) + !aligned);
}

// `width` is the tokens that the kernel's wgmma takes.
inline Job make_job(const QuantGemm& gemm, const QuantPlan& plan, int width) {
  const auto& [x, x_scales, norm, rounds, weight, outputs, groups] = gemm;
  const bool stages_row = norm.weight || (rounds && !x_scales);
  const bool may_halve = !rounds && weight.group % kTileK == 0 && plan.tile_tokens <= 32;
  if (weight.columns % kPanelWidth || outputs % kStripRows || groups.sources || norm.float_weight ||
      plan.tile_tokens > width || (width > 128 && plan.tile_outputs < 128) ||
      (plan.tile_outputs == kHalvedOutputs && !may_halve) || (stages_row && x.rows > 1) ||
      (norm.weight && weight.columns > kWidestNormedRow) ||
      (rounds && (weight.coding != Coding::kFp8 || groups.tiles ||
                  (weight.groups > 1 && weight.group % kTileK)))) {
    throw std::runtime_error("quant_gemm_sm90: the plan does not fit the shapes");
  }
  const auto aligned = [](int bytes) { return ceil_div(bytes, kSwizzleSpan) * kSwizzleSpan; };
  Job job = {.gemm = gemm, .tile_tokens = plan.tile_tokens, .tile_outputs = plan.tile_outputs};
  job.walk = Walk::over(x, groups, plan.tile_tokens, ceil_div(outputs, plan.tile_outputs), 1,
                        device().multiprocessors * plan.residents);
  job.k_tiles = ceil_div(weight.columns, kTileK);
  job.staged_bytes = stages_row ? StagedRow::bytes(weight.columns, norm) : 0;
  job.k_tile_panels = rounds ? 1 : kTileK / kPanelWidth;
  job.per_group = UINT32_MAX / weight.group + 1;

  const int strips = plan.tile_outputs / kStripRows;
  const int k_tile_pieces = kTileK / kChunkInputs / piece_chunks(weight.coding);
  const int k_tile_x_bytes = stages_row ? 0 : job.k_tile_panels * plan.tile_tokens * kPanelRowBytes;
  const int k_tile_bytes = k_tile_x_bytes + strips * k_tile_pieces * kPieceBytes;
  const int most_bytes = std::min(plan.stage_bytes, (plan.shared_bytes - job.staged_bytes) / 3);
  job.stage_k_tiles = std::clamp(most_bytes / k_tile_bytes, 1, job.k_tiles);
  const int stage_pieces = job.stage_k_tiles * k_tile_pieces;
  const int records = stage_groups(weight, job.stage_k_tiles * kTileK);
  job.x_bytes = aligned(job.stage_k_tiles * k_tile_x_bytes);
  job.strip_piece_bytes = stage_pieces * kPieceBytes;
  job.strip_record_bytes = records * weight.record_bytes;
  job.records_at = job.x_bytes + strips * job.strip_piece_bytes;
  job.stage_bytes = aligned(job.records_at + strips * job.strip_record_bytes);

  // wgmma reads its whole width of x, and each warp looks ahead, both past the last stage's end.
  const int overhang = (width - plan.tile_tokens) * kPanelRowBytes + job.x_bytes - job.stage_bytes;
  const int scale_bytes = rounds ? kMostWarps * width * sizeof(float) : 0;
  const int last_bytes = std::max({overhang, scale_bytes, 5 * kPieceBytes});
  job.stages =
      std::min(kMaxStages, (plan.shared_bytes - job.staged_bytes - last_bytes) / job.stage_bytes);
  if (job.stages < 2) {
    throw std::runtime_error("quant_gemm_sm90: the pipeline does not fit its shared memory");
  }
  job.stages_in_flight =
      std::clamp(plan.flight_bytes / (strips * job.strip_piece_bytes), 2, job.stages);

  const int all_strips = weight.rows / kStripRows;
  job.piece_map = run_map(weight.pieces, kPieceBytes, {strip_pieces(weight), stage_pieces},
                          {all_strips, strips});
  job.record_map =
      run_map(weight.records, weight.record_bytes, {weight.groups, records}, {all_strips, strips});
  if (!stages_row)
    job.x_map = panel_map(x, plan.tile_tokens, job.stage_k_tiles * job.k_tile_panels);
  return job;
}

#if PELTON_HOPPER

struct Tile {
  int first_token, tokens;
  int output;
  int expert_row;  // where its expert's weights start
};

// Calls visit(tile) for each of this block's tiles.
template <bool kWholeWarps, class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  for_each_stop<kWholeWarps>(job.walk, [&](const Stop& stop) {
    visit(Tile{stop.first_token, stop.tokens, stop.column * job.tile_outputs,
               stop.expert * job.gemm.outputs});
  });
}

// Past the last input, TMA gives zeros for both operands.
__device__ inline void produce_weights(const Job& job, const Pipeline& pipeline) {
  const int strips = job.tile_outputs / kStripRows;
  PipelineState place;
  Pace pace;
  for_each_tile<false>(job, [&](const Tile& tile) {
    const int strip = (tile.expert_row + tile.output) / kStripRows;
#pragma unroll 1
    for (int k_tile = 0, piece = 0; k_tile < job.k_tiles; k_tile += job.stage_k_tiles) {
      pace.wait_for_room(pipeline.weights_full, job.stages, job.stages_in_flight);
      const Barrier full = pipeline.weights_full[place.stage];
      const uint32_t stage = pipeline.buffers + place.stage * job.stage_bytes;
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      full.arrive_expecting(strips * (job.strip_piece_bytes + job.strip_record_bytes));
      load_box({stage + job.records_at, full}, job.record_map,
               __umulhi(k_tile * kTileK, job.per_group), strip);
      load_box({stage + job.x_bytes, full, 1, job.walk.evicts_first}, job.piece_map, piece, strip);
      piece += job.strip_piece_bytes / kPieceBytes;
      place.advance(job.stages);
    }
  });
  // This wait has a deadline, and so watches over the waits of the warps that multiply.
  wait_until_empty(pipeline.empty, job.stages, place);
}

// One row of x stands for every row of a list of tiles.
__device__ inline void produce_x(const Job& job, const Pipeline& pipeline) {
  const int bytes = job.stage_k_tiles * job.k_tile_panels * job.tile_tokens * kPanelRowBytes;
  PipelineState place;
  prefetch_map(job.x_map);
  for_each_tile<false>(job, [&](const Tile& tile) {
    wait_for_inputs();
#pragma unroll 1
    for (int k_tile = 0; k_tile < job.k_tiles;
         k_tile += job.stage_k_tiles, place.advance(job.stages)) {
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      pipeline.x_full[place.stage].arrive_expecting(bytes);
      load_box({pipeline.buffers + place.stage * job.stage_bytes, pipeline.x_full[place.stage]},
               job.x_map, job.gemm.x.rows > 1 ? tile.first_token : 0, k_tile * job.k_tile_panels);
    }
  });
}

#endif

}  // namespace pelton::quant_sm90
