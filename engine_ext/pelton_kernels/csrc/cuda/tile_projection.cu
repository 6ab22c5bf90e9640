// tile_projection: epilogue(rms_norm(x) @ weight.T) on Hopper, for any number of tokens.
// Shapes: x [T, K], weight [N, K], bf16; K % 64 == 0, N % 32 == 0. The norm is optional, and only
//         for one token of at most 4,096 values.
// Layout: resident blocks share out tiles of the output. Two threads feed a ring by TMA, one with
//         weights and one with x; one or two warpgroups take 64 tokens each. The blocks of a
//         cluster split the loading of what they share: weights if tiles are wide, else x.
// Sum:    each output is one chain over K, in order: the bits of cuBLASLt without split-K.
// Bound:  reading the weights, up to some 300 tokens; then the tensor cores.
//
// Weights depend on no kernel, so the ring fills while the kernels before this one still run, and
// memory stays busy while they hand over their results.
#include <algorithm>

#include "epilogues.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace pelton {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kGroupTokens = 64;
constexpr int kProducerThreads = 64;
constexpr int kMaxStages = 16;
constexpr int kNormPacks = 4;  // of x, per thread

// Wide tiles have one panel per stage, and shuffled rows so that their stores are wide too.
__host__ __device__ constexpr bool is_wide(int tile_outputs) { return tile_outputs >= 128; }

struct Job {
  CUtensorMap weight_map, x_map;
  Projection projection;
  Norm norm;
  TilePlan plan;
  int cluster_tokens, cluster_outputs;  // what a cluster covers at a time
  int normed_bytes;                     // they come before the ring
  int x_bytes;                          // of a stage; its weights follow
  int stage_bytes;
};

#if PELTON_HOPPER

constexpr int kBandTokens = 2048;  // tiles are taken band by band, so that x stays in L2

struct Ring {
  Barriers weights_full, x_full, empty;
  uint32_t buffers;
};

// Calls visit(first token, first output) for each of this block's tiles.
template <int kOutputs, class Visit>
__device__ void for_each_tile(const Job& job, Visit visit) {
  const TilePlan& plan = job.plan;
  const int rows = ceil_div(job.projection.tokens, job.cluster_tokens);
  const int columns = ceil_div(job.projection.outputs, job.cluster_outputs);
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

template <int kOutputs>
__device__ void produce_weights(const Job& job, const Ring& ring) {
  const TilePlan& plan = job.plan;
  const int panels = job.projection.inputs / kPanelWidth;
  const int sharers = is_wide(kOutputs) ? plan.cluster : 1;
  const int share = blockIdx.x % sharers * kOutputs / sharers;
  const bool read_once = job.projection.tokens <= job.cluster_tokens;
  const uint64_t policy = read_once ? evict_first() : evict_normally();
  RingCursor place, oldest;
  int in_flight = 0;
  for_each_tile<kOutputs>(job, [&](int, int output) {
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += plan.stage_panels, place.advance(plan.stages)) {
      // Asking for more than keeps memory busy only lengthens the queue that x must wait in.
      if (in_flight == plan.stages_in_flight) {
        ring.weights_full[oldest.stage].wait(oldest.lap);
        oldest.advance(plan.stages);
      } else {
        ++in_flight;
      }
      ring.empty[place.stage].wait(place.lap ^ 1);
      const Barrier full = ring.weights_full[place.stage];
      const uint32_t target = ring.buffers + place.stage * job.stage_bytes + job.x_bytes;
      full.arrive_expecting(job.stage_bytes - job.x_bytes);
      if constexpr (is_wide(kOutputs)) {
        load_shuffled_box(target + share * kPanelRowBytes, job.weight_map, output + share, panel,
                          full, policy, sharers);
      } else {
        load_box(target, job.weight_map, output, panel, full, policy, 1);
      }
    }
  });
}

template <int kOutputs>
__device__ void produce_x(const Job& job, const Ring& ring) {
  const TilePlan& plan = job.plan;
  const int panels = job.projection.inputs / kPanelWidth;
  const int panel_bytes = plan.tile_tokens * kPanelRowBytes;
  const int sharers = is_wide(kOutputs) ? 1 : plan.cluster;
  const int share = blockIdx.x % sharers * plan.stage_panels / sharers;
  const uint64_t policy = evict_normally();
  RingCursor place;
  prefetch_map(job.x_map);
  for_each_tile<kOutputs>(job, [&](int token, int) {
    wait_for_inputs();
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += plan.stage_panels, place.advance(plan.stages)) {
      ring.empty[place.stage].wait(place.lap ^ 1);
      ring.x_full[place.stage].arrive_expecting(plan.stage_panels * panel_bytes);
      load_box(ring.buffers + place.stage * job.stage_bytes + share * panel_bytes, job.x_map, token,
               panel + share, ring.x_full[place.stage], policy, sharers);
    }
  });
}

// Leaves rms_norm(x) at `normed` as panels of one row, by one warpgroup.
__device__ void norm_into_shared(const Job& job, uint32_t normed) {
  __shared__ float chunk_sums[kNormPacks * kGroupThreads / 32];
  const int inputs = job.projection.inputs;
  const auto sync_group = [] { asm volatile("bar.sync 1, %0;" ::"n"(kGroupThreads) : "memory"); };
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i) {
      const int column = (i * kGroupThreads + threadIdx.x) * 8;
      if (column < inputs) visit(i, column);
    }
  };
  Pack values[kNormPacks] = {}, weights[kNormPacks] = {};
  for_each_pack([&](int i, int column) { weights[i] = load_pack(job.norm.weight + column); });
  wait_for_inputs();
  for_each_pack([&](int i, int column) { values[i] = load_pack(job.projection.x + column); });
#pragma unroll
  for (int i = 0; i < kNormPacks; ++i) {
    chunk_sums[(i * kGroupThreads + threadIdx.x) / 32] = sum_chunk_squares(values[i]);
  }
  sync_group();
  float squares = 0;
#pragma unroll
  for (float sum : chunk_sums) squares = __fadd_rn(squares, sum);
  const float scale = inverse_rms(squares, inputs, job.norm.eps);
  for_each_pack([&](int i, int column) {
    *shared_pointer<Pack>(swizzle(normed + column * sizeof(bf16))) =
        normalize(values[i], scale, weights[i]);
  });
  fence_async_proxy();
  sync_group();
}

// A lane's part of one token's row of a tile: runs of kPairs neighbouring pairs of columns.
template <class Epilogue, int kOutputs>
class RowWriter {
 public:
  __device__ RowWriter(const Job& job, const Epilogue& epilogue, int token, int last_token,
                       int first_output)
      : epilogue_(epilogue),
        row_(epilogue.row(min(token, last_token))),
        first_column_(first_output + threadIdx.x % 4 * 2 * kPairs),
        columns_(job.projection.outputs),
        present_(token <= last_token) {}

  // A narrow tile has the registers to do this before its product.
  __device__ void fetch_early() {
    if (kRuns == kAtOnce && present_) fetch(0);
  }

  __device__ void write(const float (&sums)[kOutputs / 8][4], int half) {
    if (!present_) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (kRuns != kAtOnce && run % kAtOnce == 0) fetch(run);
      Pairs<kPairs> values;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        values.pairs[i] =
            pack(sums[run * kPairs + i][2 * half], sums[run * kPairs + i][2 * half + 1]);
      }
      if (column(run) < columns_)
        epilogue_.finish(row_, column(run), fetched_[run % kAtOnce], values);
    }
  }

 private:
  static constexpr int kPairs = is_wide(kOutputs) ? 4 : 1;
  static constexpr int kRuns = kOutputs / (8 * kPairs);
  using Fetched = typename Epilogue::template Fetched<kPairs>;
  static constexpr int kMost = sizeof(Fetched) > sizeof(Pack) ? 1 : 4;
  static constexpr int kAtOnce = kRuns < kMost ? kRuns : kMost;

  __device__ int column(int run) const { return first_column_ + run * 8 * kPairs; }

  __device__ void fetch(int first_run) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      epilogue_.fetch(row_, min(column(first_run + i), columns_ - 2 * kPairs), fetched_[i]);
    }
  }

  const Epilogue& epilogue_;
  decltype(epilogue_.row(0)) row_;
  int first_column_, columns_;
  bool present_;
  Fetched fetched_[kAtOnce] = {};
};

template <int kOutputs, class Epilogue>
__device__ void consume(const Job& job, const Epilogue& epilogue, const Ring& ring, int group) {
  const TilePlan& plan = job.plan;
  const int panels = job.projection.inputs / kPanelWidth;
  const int stage_panels = is_wide(kOutputs) ? 1 : plan.stage_panels;
  const int x_panel_bytes = plan.tile_tokens * kPanelRowBytes;
  const bool normed = !is_wide(kOutputs) && job.norm.weight;
  const int released_block = threadIdx.x % kGroupThreads;
  const auto release = [&](int stage) {
    if (released_block < plan.cluster) ring.empty[stage].arrive_in(released_block);
  };
  RingCursor place;
  bool started = false;
  for_each_tile<kOutputs>(job, [&](int first_token, int output) {
    const int token = first_token + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int last_token = min(first_token + plan.tile_tokens, job.projection.tokens) - 1;
    RowWriter<Epilogue, kOutputs> upper(job, epilogue, token, last_token, output);
    RowWriter<Epilogue, kOutputs> lower(job, epilogue, token + 8, last_token, output);
    if (!started && normed) norm_into_shared(job, ring.buffers - job.normed_bytes);
    started = true;
    wait_for_inputs();
    upper.fetch_early();
    lower.fetch_early();

    float sums[kOutputs / 8][4] = {};
    int previous = 0;
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += stage_panels, place.advance(plan.stages)) {
      const uint32_t buffer = ring.buffers + place.stage * job.stage_bytes;
      Operand x(normed ? ring.buffers - job.normed_bytes + panel * x_panel_bytes
                       : buffer + group * kGroupTokens * kPanelRowBytes);
      Operand weights(buffer + job.x_bytes);
      ring.weights_full[place.stage].wait(place.lap);
      if (!normed) ring.x_full[place.stage].wait(place.lap);
      int left = stage_panels;
#pragma unroll 1
      do {
        begin_products();
#pragma unroll
        for (int step = 0; step < 4; ++step) wgmma(sums, x + step * 32, weights + step * 32);
        commit_products();
        x = x + x_panel_bytes;
        weights = weights + kOutputs * kPanelRowBytes;
        if (left == stage_panels && panel > 0) {
          wait_for_products<1>();
          release(previous);
        }
      } while (--left > 0);
      previous = place.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
    upper.write(sums, 0);
    lower.write(sums, 1);
  });
}

__device__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      " barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

#endif

template <class Epilogue, int kOutputs>
__global__ void __maxnreg__(is_wide(kOutputs) ? 168 : 96)
    tile_projection_kernel(const __grid_constant__ Job job, const Epilogue epilogue) {
#if PELTON_HOPPER
  __shared__ uint64_t barriers[3][kMaxStages];
  const Ring ring = {Barriers(barriers[0]), Barriers(barriers[1]), Barriers(barriers[2]),
                     dynamic_shared_memory() + job.normed_bytes};
  const int warp = uniform(threadIdx.x / 32), groups = blockDim.x / kGroupThreads;
  const bool clustered = job.plan.cluster > 1;
  let_next_kernel_start();
  if (blockIdx.x >= job.plan.blocks) return wait_for_inputs();
  if (threadIdx.x < job.plan.stages) {
    ring.weights_full[threadIdx.x].init(1);
    ring.x_full[threadIdx.x].init(1);
    ring.empty[threadIdx.x].init(groups * job.plan.cluster);
    fence_async_proxy();
  }
  if (warp == 4 * groups) prefetch_map(job.weight_map);
  clustered ? sync_cluster() : __syncthreads();
  if (warp < 4 * groups) {
    consume<kOutputs>(job, epilogue, ring, warp / 4);
  } else if (warp == 4 * groups) {
    if (elect_one()) produce_weights<kOutputs>(job, ring);
  } else if (!job.norm.weight) {
    if (elect_one()) produce_x<kOutputs>(job, ring);
  }
  if (clustered) sync_cluster();  // the others may still arrive at this block's barriers
#endif
}

Job make_job(const Projection& projection, Norm norm, const TilePlan& plan) {
  const auto& [x, weight, tokens, inputs, outputs] = projection;
  const bool wide = is_wide(plan.tile_outputs);
  if (inputs % (plan.stage_panels * kPanelWidth) || outputs % 32 || plan.blocks % plan.cluster ||
      plan.tile_tokens > 2 * kGroupTokens || plan.stages < 2 || plan.stages > kMaxStages ||
      plan.stages_in_flight > plan.stages || plan.stage_panels % (wide ? 1 : plan.cluster) ||
      (wide && plan.stage_panels > 1) ||
      (norm.weight && (wide || plan.tile_tokens > 1 || inputs > kNormPacks * kGroupThreads * 8))) {
    throw std::runtime_error("tile_projection: the plan does not fit the shapes");
  }
  const auto aligned = [](int bytes) { return ceil_div(bytes, kSwizzleSpan) * kSwizzleSpan; };
  Job job = {.projection = projection, .norm = norm, .plan = plan};
  job.weight_map =
      wide ? shuffled_panel_map(weight, outputs, inputs, plan.tile_outputs / plan.cluster)
           : panel_map(weight, outputs, inputs, plan.tile_outputs, plan.stage_panels);
  job.cluster_tokens = plan.tile_tokens * (wide ? plan.cluster : 1);
  job.cluster_outputs = plan.tile_outputs * (wide ? 1 : plan.cluster);
  if (norm.weight) {
    job.normed_bytes = aligned(inputs * sizeof(bf16));
  } else {
    const int box_panels = wide ? 1 : plan.stage_panels / plan.cluster;
    job.x_map = panel_map(x, tokens, inputs, plan.tile_tokens, box_panels);
    job.x_bytes = aligned(plan.stage_panels * plan.tile_tokens * kPanelRowBytes);
  }
  job.stage_bytes = job.x_bytes + plan.stage_panels * plan.tile_outputs * kPanelRowBytes;
  // wgmma reads 64 rows of x even where there are fewer, and their sums are dropped.
  const int last_bytes = std::max(job.stage_bytes, job.x_bytes + kGroupTokens * kPanelRowBytes);
  if (job.normed_bytes + (plan.stages - 1) * job.stage_bytes + last_bytes > plan.shared_bytes) {
    throw std::runtime_error("tile_projection: the ring does not fit its shared memory");
  }
  return job;
}

template <int kOutputs, class Epilogue>
void launch_tiles(const Job& job, const Epilogue& epilogue, cudaStream_t stream) {
  const TilePlan& plan = job.plan;
  const int groups = ceil_div(plan.tile_tokens, kGroupTokens);
  // Every multiprocessor gets a block, if only to hold its place. One left empty would take two
  // blocks of the next kernel, which would then finish last.
  const int blocks = device().multiprocessors / plan.cluster * plan.cluster;
  const Grid grid = {dim3(blocks), groups * kGroupThreads + kProducerThreads,
                     kSwizzleSpan + plan.shared_bytes, plan.cluster};
  launch<tile_projection_kernel<Epilogue, kOutputs>>(grid, stream, job, epilogue);
}

}  // namespace

bool has_tile_projection() { return device().hopper; }

void tile_projection(const Projection& projection, Norm norm, const Output& output,
                     const TilePlan& plan, cudaStream_t stream) {
  const Job job = make_job(projection, norm, plan);
  with_epilogue(output, projection.outputs, [&](const auto& epilogue) {
    switch (job.plan.tile_outputs) {
      case 16:
        return launch_tiles<16>(job, epilogue, stream);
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
