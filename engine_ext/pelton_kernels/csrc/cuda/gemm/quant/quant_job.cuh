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
constexpr int kWarpTokens = 8;      // up to which warps multiply 4-bit weights by themselves
constexpr int kAheadBytes = 4096;   // of the next weights, in one request

// Runs of the next GEMM's weights, evenly spread, so that all of its blocks find some in L2.
struct Ahead {
  const char* data;
  int runs, stride;
  int cycles;  // between two of a block's runs
};

// Shared memory has a staged row, the pipeline, and then each warp's scales for x or another
// block's sums. A stage has panels of x, then each strip's pieces, then each strip's records.
struct Job {
  CUtensorMap piece_map, record_map, x_map;
  QuantGemm gemm;
  int tile_tokens, tile_outputs;
  Walk walk;
  Ahead ahead;
  int k_tiles, split_k_tiles, stage_k_tiles, stages, stages_in_flight;
  int staged_bytes;  // 0 unless the kernel prepares its one row of x itself
  int k_tile_panels, k_tile_pieces, x_bytes, strip_piece_bytes, records_at, strip_record_bytes,
      stage_bytes;
  uint32_t per_group;  // 2^32 / the group's inputs, rounded up
};

// The most groups that a stage's inputs belong to. Stages count from input 0, and from `restart`.
inline int stage_groups(const QuantMatrix& weight, int inputs, int restart) {
  const auto [shorter, longer] = std::minmax(inputs, weight.group);
  const bool aligned = longer % shorter == 0 && restart % shorter == 0;
  return std::min(weight.groups, ceil_div(inputs, weight.group) + !aligned);
}

inline Ahead plan_ahead(const Region& next, const QuantPlan& plan, int blocks) {
  const int runs = int(std::min<int64_t>(plan.ahead_bytes, next.bytes) / kAheadBytes);
  if (!runs) return {};
  const int stride = int(next.bytes / runs / 1024 * 1024);
  return {next.data, runs, stride, blocks * kAheadBytes / plan.ahead_rate};
}

// `width` is the tokens that the kernel's wgmma takes.
inline Job make_job(const QuantGemm& gemm, const QuantPlan& plan, int width) {
  const auto& [x, x_scales, norm, rounds, weight, outputs, groups, next_weights] = gemm;
  const bool stages_row = norm.exists() || (rounds && !x_scales);
  const bool has_nibbles = piece_chunks(weight.coding) == 2, is_paired = plan.cluster > 1;
  const bool may_halve =
      !rounds && !has_nibbles && weight.group % kTileK == 0 && plan.tile_tokens <= 32;
  const bool by_warps = has_nibbles && plan.tile_tokens <= kWarpTokens;
  const int least_outputs = by_warps ? kStripRows : may_halve ? kHalvedOutputs : 4 * kStripRows;
  const int most_splits = has_nibbles && weight.columns > kTileK ? 2 : 1;
  const int room = device().multiprocessors * plan.residents / plan.cluster;
  if (weight.columns % kPanelWidth || outputs % kStripRows || groups.sources ||
      plan.tile_tokens > width || (width > 128 && plan.tile_outputs < 128) ||
      plan.tile_outputs % least_outputs || plan.tile_outputs > kMostWarps * kStripRows ||
      (stages_row && x.rows > 1) || (norm.exists() && weight.columns > kWidestNormedRow) ||
      plan.splits > most_splits || plan.cluster > plan.splits ||
      (is_paired && (width > 128 || groups.tiles)) ||
      (rounds && (weight.coding != Coding::kFp8 || groups.tiles ||
                  (weight.groups > 1 && weight.group % kTileK)))) {
    throw std::runtime_error("quant_gemm_sm90: the plan does not fit the shapes");
  }
  const auto aligned = [](int bytes) { return ceil_div(bytes, kSwizzleSpan) * kSwizzleSpan; };
  Job job = {.gemm = gemm, .tile_tokens = plan.tile_tokens, .tile_outputs = plan.tile_outputs};
  job.walk = Walk::over(x, groups, plan.tile_tokens, ceil_div(outputs, plan.tile_outputs),
                        plan.cluster, room);
  require(!is_paired || job.walk.rows * job.walk.columns <= room,
          "quant_gemm_sm90: a pair of blocks takes only one tile");
  job.ahead = plan_ahead(next_weights, plan, job.walk.clusters * plan.cluster);
  job.k_tiles = ceil_div(weight.columns, kTileK);
  job.split_k_tiles = ceil_div(job.k_tiles, plan.splits);
  job.staged_bytes = stages_row ? StagedRow::bytes(weight.columns, norm) : 0;
  job.k_tile_panels = rounds ? 1 : kTileK / kPanelWidth;
  job.per_group = UINT32_MAX / weight.group + 1;

  const int strips = plan.tile_outputs / kStripRows;
  job.k_tile_pieces = kTileK / kChunkInputs / piece_chunks(weight.coding);
  const int k_tile_x_bytes = stages_row ? 0 : job.k_tile_panels * plan.tile_tokens * kPanelRowBytes;
  const int k_tile_bytes = k_tile_x_bytes + strips * job.k_tile_pieces * kPieceBytes;
  const int sum_bytes = is_paired ? plan.tile_outputs * width * sizeof(float) : 0;
  const int most_bytes =
      std::min(plan.stage_bytes, (plan.shared_bytes - job.staged_bytes - sum_bytes) / 3);
  job.stage_k_tiles = std::clamp(most_bytes / k_tile_bytes, 1, job.split_k_tiles);
  const int restart = plan.splits > 1 ? job.split_k_tiles : 0;
  // What a stage loads past the first split's end is wasted, so the stages are evened out.
  if (restart) job.stage_k_tiles = ceil_div(restart, ceil_div(restart, job.stage_k_tiles));
  const int stage_pieces = job.stage_k_tiles * job.k_tile_pieces;
  const int records = stage_groups(weight, job.stage_k_tiles * kTileK, restart * kTileK);
  job.x_bytes = aligned(job.stage_k_tiles * k_tile_x_bytes);
  job.strip_piece_bytes = stage_pieces * kPieceBytes;
  job.strip_record_bytes = records * weight.record_bytes;
  job.records_at = job.x_bytes + strips * job.strip_piece_bytes;
  job.stage_bytes = aligned(job.records_at + strips * job.strip_record_bytes);

  // wgmma reads its whole width of x, and each warp looks ahead, both past the last stage's end.
  const int overhang = (width - plan.tile_tokens) * kPanelRowBytes + job.x_bytes - job.stage_bytes;
  const int scale_bytes = rounds ? kMostWarps * width * sizeof(float) : 0;
  const int last_bytes = std::max({overhang, scale_bytes, sum_bytes, 5 * kPieceBytes});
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

// A run of K tiles that is summed from zero.
struct Split {
  int first, end;
};

// Calls visit(split) for each split of a tile that this block takes.
template <class Visit>
__device__ void for_each_split(const Job& job, Visit visit) {
  int first = cluster_rank(job.walk) * job.split_k_tiles;
#pragma unroll 1
  do {
    visit(Split{first, min(first + job.split_k_tiles, job.k_tiles)});
    first += job.split_k_tiles;
  } while (first < job.k_tiles && job.walk.cluster == 1);
}

// Calls visit(its first K tile) for each stage of a tile.
template <class Visit>
__device__ void for_each_stage(const Job& job, Visit visit) {
  for_each_split(job, [&](Split split) {
#pragma unroll 1
    for (int k_tile = split.first; k_tile < split.end; k_tile += job.stage_k_tiles) visit(k_tile);
  });
}

// Memory would stand idle from a block's last request until its last stage has been multiplied. It
// stops then, so that it never holds up the next kernel.
__device__ inline void fetch_ahead(const Job& job, Barrier last_stage_empty, int lap) {
  const auto [data, runs, stride, cycles] = job.ahead;
  uint32_t due = clock();
#pragma unroll 1
  for (int run = blockIdx.x; run < runs && !last_stage_empty.has_passed(lap);) {
    if (int(uint32_t(clock()) - due) < 0) {
      __nanosleep(50);
      continue;
    }
    prefetch_bulk(data + int64_t(run) * stride, kAheadBytes);
    run += job.walk.clusters * job.walk.cluster;
    due += cycles;
  }
}

// Past the last input, TMA gives zeros for both operands.
__device__ inline void produce_weights(const Job& job, const Pipeline& pipeline) {
  const int strips = job.tile_outputs / kStripRows;
  PipelineState place, last;
  Pace pace;
  for_each_tile<false>(job, [&](const Tile& tile) {
    const int strip = (tile.expert_row + tile.output) / kStripRows;
    for_each_stage(job, [&](int k_tile) {
      pace.wait_for_room(pipeline.weights_full, job.stages, job.stages_in_flight);
      const Barrier full = pipeline.weights_full[place.stage];
      const uint32_t stage = pipeline.buffers + place.stage * job.stage_bytes;
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      full.arrive_expecting(strips * (job.strip_piece_bytes + job.strip_record_bytes));
      load_box({stage + job.records_at, full}, job.record_map,
               __umulhi(k_tile * kTileK, job.per_group), strip);
      load_box({stage + job.x_bytes, full, 1, job.walk.evicts_first}, job.piece_map,
               k_tile * job.k_tile_pieces, strip);
      last = place;
      place.advance(job.stages);
    });
  });
  if (job.ahead.runs) {
    pace.wait_for_room(pipeline.weights_full, job.stages, job.stages_in_flight);
    fetch_ahead(job, pipeline.empty[last.stage], last.lap);
  }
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
    for_each_stage(job, [&](int k_tile) {
      pipeline.empty[place.stage].wait(place.lap ^ 1);
      pipeline.x_full[place.stage].arrive_expecting(bytes);
      load_box({pipeline.buffers + place.stage * job.stage_bytes, pipeline.x_full[place.stage]},
               job.x_map, job.gemm.x.rows > 1 ? tile.first_token : 0, k_tile * job.k_tile_panels);
      place.advance(job.stages);
    });
  });
}

#endif

}  // namespace pelton::quant_sm90
