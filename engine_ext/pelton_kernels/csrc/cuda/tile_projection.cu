// tile_projection: epilogue(x @ weight.T) for many tokens, on Hopper.
// Shapes: x [T, K], weight [N, K], bf16; K % 64 == 0, N % 32 == 0.
// Layout: resident blocks share out tiles of the output. One thread feeds a ring by TMA; one or two
//         warpgroups take 64 tokens each. The two blocks of a cluster work on different tokens
//         with the same weights, and each loads half of those for both.
// Sum:    each output is one chain over K, in order: the bits of stream_projection.
// Bound:  tensor cores from some 300 tokens up; below that, memory and L2.
#include <algorithm>

#include "epilogues.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace pelton {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kGroupTokens = 64;
constexpr int kMaxStages = 32;
constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that x stays in L2

struct Job {
  CUtensorMap weight_map, x_map;
  Projection projection;
  TilePlan plan;
  int x_bytes;  // of a stage; its weights follow
  int stage_bytes;
};

#if PELTON_HOPPER

struct Ring {
  Barrier full[kMaxStages], empty[kMaxStages];
};

// Calls visit(first token, first output) for each of this block's tiles.
template <class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  const TilePlan& plan = job.plan;
  const int cluster_tokens = plan.tile_tokens * plan.cluster;
  const int rows = ceil_div(job.projection.tokens, cluster_tokens);
  const int columns = ceil_div(job.projection.outputs, plan.tile_outputs);
  const int band_rows = kBandTokens / cluster_tokens;
  for (int i = blockIdx.x / plan.cluster; i < rows * columns; i += gridDim.x / plan.cluster) {
    const int band_start = i / (band_rows * columns) * band_rows;
    const int within = i - band_start * columns, height = min(band_rows, rows - band_start);
    visit((band_start + within % height) * cluster_tokens +
              int(blockIdx.x) % plan.cluster * plan.tile_tokens,
          within / height * plan.tile_outputs);
  }
}

__device__ void produce(const Job& job, Ring& ring, uint32_t buffers) {
  const TilePlan& plan = job.plan;
  const int panels = job.projection.inputs / kPanelWidth;
  const int share = blockIdx.x % plan.cluster * plan.tile_outputs / plan.cluster;
  const bool read_once = job.projection.tokens <= plan.tile_tokens * plan.cluster;
  const uint64_t weight_policy = read_once ? evict_first() : evict_normally();
  RingCursor place;
  bool started = false;
  prefetch_map(job.x_map);
  for_each_tile(job, [&](int token, int output) {
    const auto load_weights = [&](int stage, int panel) {
      ring.full[stage].arrive_expecting(job.stage_bytes);
      load_shuffled_box(buffers + stage * job.stage_bytes + job.x_bytes + share * kPanelRowBytes,
                        job.weight_map, output + share, panel, ring.full[stage], weight_policy,
                        plan.cluster > 1);
    };
    // The first weights load while the previous kernel still runs.
    const int early = started ? 0 : min(plan.stages, panels);
    for (int panel = 0; panel < early; ++panel) load_weights(panel, panel);
    if (!started) wait_for_inputs();
    started = true;
    for (int panel = 0; panel < panels; ++panel, place.advance(plan.stages)) {
      if (panel >= early) {
        ring.empty[place.stage].wait(place.lap ^ 1);
        load_weights(place.stage, panel);
      }
      load_box(buffers + place.stage * job.stage_bytes, job.x_map, token, panel,
               ring.full[place.stage], evict_normally());
    }
  });
}

// Thanks to shuffled_panel_map, four blocks of a lane's sums are 8 neighbouring columns.
template <class Epilogue, class Row, int kBlocks>
__device__ void finish_row(const Epilogue& epilogue, Row row, const float (&sums)[kBlocks][4],
                           int half, int first_column, int columns) {
  using Fetched = typename Epilogue::template Fetched<4>;
  constexpr int kMost = sizeof(Fetched) > sizeof(Pack) ? 1 : 4;  // what the registers allow
  constexpr int kRuns = kBlocks / 4, kAtOnce = kRuns < kMost ? kRuns : kMost;
#pragma unroll
  for (int first = 0; first < kRuns; first += kAtOnce) {
    Fetched fetched[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      epilogue.fetch(row, min(first_column + (first + i) * 32, columns - 8), fetched[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Pack values;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* pair = sums[(first + i) * 4 + j] + 2 * half;
        values.pairs[j] = pack(pair[0], pair[1]);
      }
      const int column = first_column + (first + i) * 32;
      if (column < columns) epilogue.finish(row, column, fetched[i], values);
    }
  }
}

template <int kOutputs, class Epilogue>
__device__ void consume(const Job& job, const Epilogue& epilogue, Ring& ring, uint32_t buffers) {
  const TilePlan& plan = job.plan;
  const int panels = job.projection.inputs / kPanelWidth;
  const int group = threadIdx.x / kGroupThreads, lane = threadIdx.x % 32;
  const int own_token = threadIdx.x / 32 * 16 + lane / 4;
  const auto release = [&](int stage) {
    const int target = threadIdx.x % kGroupThreads;
    if (target < plan.cluster) ring.empty[stage].arrive_in(target);
  };
  RingCursor place;
  wait_for_inputs();
  for_each_tile(job, [&](int token, int output) {
    const int last_token = min(token + plan.tile_tokens, job.projection.tokens) - 1;
    const decltype(epilogue.row(0)) rows[] = {epilogue.row(min(token + own_token, last_token)),
                                              epilogue.row(min(token + own_token + 8, last_token))};
    float sums[kOutputs / 8][4] = {};
    int previous = 0;
    for (int panel = 0; panel < panels; ++panel, place.advance(plan.stages)) {
      const uint32_t buffer = buffers + place.stage * job.stage_bytes;
      const uint64_t x = panel_descriptor(buffer + group * kGroupTokens * kPanelRowBytes);
      const uint64_t weights = panel_descriptor(buffer + job.x_bytes);
      ring.full[place.stage].wait(place.lap);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma(sums, x + 2 * step, weights + 2 * step);
      commit_products();
      wait_for_products<1>();
      if (panel > 0) release(previous);
      previous = place.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (token + own_token + half * 8 <= last_token) {
        finish_row(epilogue, rows[half], sums, half, output + lane % 4 * 8, job.projection.outputs);
      }
    }
  });
}

__device__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

#endif

template <class Epilogue, int kOutputs>
__global__ void __launch_bounds__(2 * kGroupThreads + 32, kOutputs <= 64 ? 2 : 1)
    tile_projection_kernel(const __grid_constant__ Job job, const Epilogue epilogue) {
#if PELTON_HOPPER
  __shared__ Ring ring;
  const int groups = blockDim.x / kGroupThreads;
  const bool clustered = job.plan.cluster > 1;
  let_next_kernel_start();
  if (threadIdx.x < job.plan.stages) {
    ring.full[threadIdx.x].init(1);
    ring.empty[threadIdx.x].init(groups * job.plan.cluster);
    fence_async_proxy();
  }
  clustered ? sync_cluster() : __syncthreads();
  // The shuffle tells the compiler that a warp takes one branch, or it would serialize wgmma.
  if (__shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0) < groups) {
    consume<kOutputs>(job, epilogue, ring, dynamic_shared_memory());
  } else if (threadIdx.x % 32 == 0) {
    produce(job, ring, dynamic_shared_memory());
  }
  if (clustered) sync_cluster();  // the twin may still arrive at this block's barriers
#endif
}

template <int kOutputs, class Epilogue>
void launch_tiles(const Job& job, const Epilogue& epilogue, cudaStream_t stream) {
  const TilePlan& plan = job.plan;
  const int groups = ceil_div(plan.tile_tokens, kGroupTokens);
  // wgmma reads 64 rows even where the tile has fewer. Their sums are dropped.
  const int overhang = std::max(0, groups * kGroupTokens * kPanelRowBytes - job.stage_bytes);
  const Grid grid = {dim3(plan.blocks), groups * kGroupThreads + 32,
                     kSwizzleSpan + plan.stages * job.stage_bytes + overhang, plan.cluster};
  launch<tile_projection_kernel<Epilogue, kOutputs>>(grid, stream, job, epilogue);
}

}  // namespace

bool has_tile_projection() { return device().hopper; }

void tile_projection(const Projection& projection, const Output& output, const TilePlan& plan,
                     cudaStream_t stream) {
  const auto& [x, weight, tokens, inputs, outputs] = projection;
  if (!has_tile_projection() || inputs % kPanelWidth || outputs % 32 || plan.tile_tokens % 8 ||
      plan.tile_tokens > 2 * kGroupTokens || plan.tile_outputs % (32 * plan.cluster) ||
      plan.stages < 2 || plan.stages > kMaxStages || plan.blocks % plan.cluster) {
    throw std::runtime_error("tile_projection: the plan does not fit the shapes");
  }
  const Job job = {shuffled_panel_map(weight, outputs, inputs, plan.tile_outputs / plan.cluster),
                   panel_map(x, tokens, inputs, plan.tile_tokens, 1),
                   projection,
                   plan,
                   plan.tile_tokens * kPanelRowBytes,
                   (plan.tile_tokens + plan.tile_outputs) * kPanelRowBytes};
  with_epilogue(output, outputs, [&](const auto& epilogue) {
    switch (job.plan.tile_outputs) {
      case 32:
        return launch_tiles<32>(job, epilogue, stream);
      case 64:
        return launch_tiles<64>(job, epilogue, stream);
      case 128:
        return launch_tiles<128>(job, epilogue, stream);
      case 256:
        return launch_tiles<256>(job, epilogue, stream);
    }
    throw std::runtime_error("tile_projection: no kernel for tiles of this width");
  });
}

}  // namespace pelton
