// stream_projection: epilogue(rms_norm(x) @ weight.T) for a few tokens; the norm is optional.
// Shapes: x [T, K], weight [N, K], bf16; K % 64 == 0, N % 2 == 0; with a norm, T <= 8.
// Layout: a block takes `pass_rows` rows of the weight at a time. One warp streams them through a
//         ring in shared memory, starting while the previous kernel still runs. x goes through the
//         ring too, unless it is normed: then it stays in shared memory.
// Sum:    each output is one chain of mma over K, in order: the bits of cuBLASLt without split-K.
// Bound:  reading the weight once.
#include "epilogues.cuh"
#include "tensor_core.cuh"
#include "tma.cuh"

namespace pelton {
namespace {

constexpr int kConsumerWarps = kNormWarps;
constexpr int kThreads = 32 * (kConsumerWarps + 1);
constexpr int kMaxStages = 16;
constexpr int kMaxNormedTokens = 8;

struct Job {
  CUtensorMap weight_map, x_map;
  Projection projection;
  Norm norm;
  StreamPlan plan;
  int weight_bytes;  // of a stage; its part of x follows
  int stage_bytes;
};

struct Ring {
  Barrier full[kMaxStages], empty[kMaxStages];
};

// The next stage's worth of this block's weights.
struct WeightCursor {
  int row, panel;

  __device__ explicit WeightCursor(const Job& job)
      : row(blockIdx.x * job.plan.pass_rows), panel(0) {}

  __device__ bool more(const Job& job) const { return row < job.projection.outputs; }

  __device__ void advance(const Job& job) {
    panel += job.plan.stage_panels;
    if (panel * kPanelWidth == job.projection.inputs) {
      panel = 0;
      row += gridDim.x * job.plan.pass_rows;
    }
  }
};

#if PELTON_HOPPER

__device__ void produce(const Job& job, Ring& ring, uint32_t buffers) {
  if (threadIdx.x % 32 != 0) return;
  const StreamPlan& plan = job.plan;
  const bool streams_x = !job.norm.weight;
  const int x_bytes = streams_x ? plan.stage_panels * job.projection.tokens * kPanelRowBytes : 0;
  const auto load_weights = [&](int stage, WeightCursor at) {
    ring.full[stage].arrive_expecting(job.weight_bytes + x_bytes);
    load_box(buffers + stage * job.stage_bytes, job.weight_map, at.row, at.panel, ring.full[stage],
             evict_first());
  };
  const auto load_x = [&](int stage, WeightCursor at) {
    load_box(buffers + stage * job.stage_bytes + job.weight_bytes, job.x_map, 0, at.panel,
             ring.full[stage], evict_normally());
  };

  // Weights depend on no kernel, so memory keeps working through the wait for x.
  WeightCursor at(job);
  int filled = 0;
  for (; filled < plan.stages && at.more(job); ++filled, at.advance(job)) load_weights(filled, at);
  WeightCursor ahead = at;
  for (int i = 0; i < plan.l2_stages && ahead.more(job); ++i, ahead.advance(job)) {
    prefetch_box(job.weight_map, ahead.row, ahead.panel);
  }
  if (streams_x) {
    prefetch_map(job.x_map);
    wait_for_inputs();
    WeightCursor again(job);
    for (int stage = 0; stage < filled; ++stage, again.advance(job)) load_x(stage, again);
  }
  for (RingCursor place; at.more(job); at.advance(job), place.advance(plan.stages)) {
    ring.empty[place.stage].wait(place.lap);
    load_weights(place.stage, at);
    if (streams_x) load_x(place.stage, at);
  }
}

#else

// What load_box does, by one warp.
__device__ void copy_box(uint32_t target, const bf16* matrix, int rows, int columns, int first_row,
                         int first_panel, int box_rows, int box_panels) {
  const int lane = threadIdx.x % 32;
  for (int row = lane / 8; row < box_rows; row += 4) {
    const bool valid = first_row + row < rows;
    const bf16* source = matrix + int64_t(valid ? first_row + row : 0) * columns + lane % 8 * 8;
    for (int panel = 0; panel < box_panels; ++panel) {
      copy_async(swizzle(target + (panel * box_rows + row) * kPanelRowBytes + lane % 8 * 16),
                 source + (first_panel + panel) * kPanelWidth, valid);
    }
  }
}

__device__ void produce(const Job& job, Ring& ring, uint32_t buffers) {
  const auto& [x, weight, tokens, inputs, outputs] = job.projection;
  RingCursor place;
  for (WeightCursor at(job); at.more(job); at.advance(job), place.advance(job.plan.stages)) {
    const uint32_t buffer = buffers + place.stage * job.stage_bytes;
    const int panels = job.plan.stage_panels;
    ring.empty[place.stage].wait(place.lap ^ 1);
    copy_box(buffer, weight, outputs, inputs, at.row, at.panel, job.plan.pass_rows, panels);
    if (!job.norm.weight) {
      copy_box(buffer + job.weight_bytes, x, tokens, inputs, 0, at.panel, tokens, panels);
    }
    ring.full[place.stage].arrive_after_copies();
  }
  commit_copies();
  wait_for_copies<0>();
}

#endif

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(kNormThreads) : "memory"); }

// Leaves rms_norm(x) at `normed` as panels of T rows. The norm's weight is kept behind them.
__device__ void norm_into_shared(const Job& job, uint32_t normed) {
  __shared__ float warp_sums[kMaxNormedTokens][kNormWarps];
  const int tokens = job.projection.tokens, inputs = job.projection.inputs, packs = inputs / 8;
  const auto slot = [&](int token, int i) -> Pack& {
    return *shared_pointer<Pack>(
        swizzle(normed + (i / 8 * tokens + token) * kPanelRowBytes + i % 8 * 16));
  };
  Pack* weights = shared_pointer<Pack>(normed + tokens * inputs * sizeof(bf16));
  for (int i = threadIdx.x; i < packs; i += kNormThreads) {
    weights[i] = load_pack(job.norm.weight + i * 8);
  }
  wait_for_inputs();
  for (int i = threadIdx.x; i < packs; i += kNormThreads) {
    for (int token = 0; token < tokens; ++token) {
      copy_async(shared_address(&slot(token, i)), job.projection.x + token * inputs + i * 8);
    }
  }
  commit_copies();
  wait_for_copies<0>();
  for (int token = 0; token < tokens; ++token) {
    float squares = 0;
    for (int i = threadIdx.x; i < packs; i += kNormThreads) {
      squares = add_squares(squares, slot(token, i));
    }
    warp_sums[token][threadIdx.x / 32] = sum_lanes(squares);
  }
  sync_consumers();
  for (int token = 0; token < tokens; ++token) {
    const float scale = inverse_rms(warp_sums[token], inputs, job.norm.eps);
    for (int i = threadIdx.x; i < packs; i += kNormThreads) {
      slot(token, i) = normalize(slot(token, i), scale, weights[i]);
    }
  }
  sync_consumers();
}

// A warp's operands for one panel: kHalves * 8 tokens and kBlocks * 8 weight rows.
template <int kHalves, int kBlocks>
struct PanelOperands {
  Fragment x[2 * kHalves], weights[kBlocks][2];

  // The addresses are this lane's, before swizzling.
  __device__ void load(uint32_t x_address, uint32_t weight_address) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      load_matrices(x[i], swizzle(x_address) ^ (i * 64 / kHalves));
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      load_matrices(weights[i / 2][i % 2],
                    (swizzle(weight_address) ^ (i % 2 * 64)) + i / 2 * kSwizzleSpan);
    }
  }

  __device__ void multiply(float (&sums)[kBlocks][4]) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int half = step / 2, first = step % 2 * 2;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint32_t b0 = weights[block][half][first], b1 = weights[block][half][first + 1];
        if constexpr (kHalves == 2) {
          mma(sums[block], x[step], b0, b1);
        } else {
          mma(sums[block], {x[half][first], 0, x[half][first + 1], 0}, b0, b1);
        }
      }
    }
  }
};

template <class Epilogue, int kHalves, int kBlocks>
__global__ void __launch_bounds__(kThreads, 2)
    stream_projection_kernel(const __grid_constant__ Job job, const Epilogue epilogue) {
  __shared__ Ring ring;
  const StreamPlan& plan = job.plan;
  const int tokens = job.projection.tokens, outputs = job.projection.outputs;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warps_across = plan.pass_rows / (8 * kBlocks);
  const int busy_warps = warps_across * ceil_div(tokens, 8 * kHalves);
  const uint32_t buffers = dynamic_shared_memory();
  const uint32_t normed = buffers + plan.stages * job.stage_bytes;

  let_next_kernel_start();
  if (threadIdx.x < plan.stages) {
    ring.full[threadIdx.x].init(PELTON_HOPPER ? 1 : 32);
    ring.empty[threadIdx.x].init(busy_warps);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp == blockDim.x / 32 - 1) return produce(job, ring, buffers);

  const int first_token = warp / warps_across * 8 * kHalves;
  const int warp_row = warp % warps_across * 8 * kBlocks;
  decltype(epilogue.row(0)) rows[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    rows[half] = epilogue.row(min(first_token + half * 8 + lane / 4, tokens - 1));
  }
  if (kHalves == 1 && job.norm.weight) norm_into_shared(job, normed);
  if (warp >= busy_warps) return;
  wait_for_inputs();

  // Lanes past the last token read it again, and their sums are dropped.
  const int lane_token = min(first_token + lane % (8 * kHalves), tokens - 1);
  const uint32_t x_lane = lane_token * kPanelRowBytes + lane / (8 * kHalves) * 16;
  const uint32_t weight_lane = (warp_row + lane % 8) * kPanelRowBytes + lane / 8 * 16;
  const int x_step = tokens * kPanelRowBytes, weight_step = plan.pass_rows * kPanelRowBytes;
  RingCursor place;
  for (WeightCursor at(job); at.more(job);) {
    const int column = at.row + warp_row + lane % 4 * 2;
    typename Epilogue::template Fetched<1> fetched[kHalves][kBlocks];
#pragma unroll
    for (int i = 0; i < kHalves * kBlocks; ++i) {
      const int half = i / kBlocks, block = i % kBlocks;
      epilogue.fetch(rows[half], min(column + block * 8, outputs - 2), fetched[half][block]);
    }

    float sums[kBlocks][4] = {};
    do {
      const uint32_t buffer = buffers + place.stage * job.stage_bytes;
      uint32_t weights = buffer + weight_lane;
      uint32_t x =
          x_lane + (job.norm.weight ? normed + at.panel * x_step : buffer + job.weight_bytes);
      ring.full[place.stage].wait(place.lap);
      // The next panel loads under the latency of this one's chain of mma.
      PanelOperands<kHalves, kBlocks> even, odd;
      even.load(x, weights);
      int left = plan.stage_panels;
      for (; left > 2; left -= 2) {
        odd.load(x += x_step, weights += weight_step);
        even.multiply(sums);
        even.load(x += x_step, weights += weight_step);
        odd.multiply(sums);
      }
      if (left == 2) odd.load(x + x_step, weights + weight_step);
      even.multiply(sums);
      if (left == 2) odd.multiply(sums);
      __syncwarp();
      if (lane == 0) ring.empty[place.stage].arrive();
      place.advance(plan.stages);
      at.advance(job);
    } while (at.panel != 0);

#pragma unroll
    for (int i = 0; i < kHalves * kBlocks; ++i) {
      const int half = i / kBlocks, block = i % kBlocks;
      if (first_token + half * 8 + lane / 4 < tokens && column + block * 8 < outputs) {
        epilogue.finish(rows[half], column + block * 8, fetched[half][block],
                        Pairs<1>{pack(sums[block][2 * half], sums[block][2 * half + 1])});
      }
    }
  }
}

template <class Epilogue>
void launch_projection(const Projection& projection, Norm norm, const Epilogue& epilogue,
                       const StreamPlan& plan, cudaStream_t stream) {
  const auto& [x, weight, tokens, inputs, outputs] = projection;
  const bool few_tokens = tokens <= 8 && plan.warp_rows == 8;
  const int busy_warps = plan.pass_rows / plan.warp_rows * ceil_div(tokens, 16);
  if (inputs % (plan.stage_panels * kPanelWidth) || outputs % 2 || plan.stages > kMaxStages ||
      plan.pass_rows % plan.warp_rows || (norm.weight && !few_tokens) ||
      busy_warps > kConsumerWarps) {
    throw std::runtime_error("stream_projection: the plan does not fit the shapes");
  }
  Job job = {panel_map(weight, outputs, inputs, plan.pass_rows, plan.stage_panels),
             {},
             projection,
             norm,
             plan};
  job.stage_bytes = job.weight_bytes = plan.stage_panels * plan.pass_rows * kPanelRowBytes;
  if (!norm.weight) {
    job.x_map = panel_map(x, tokens, inputs, tokens, plan.stage_panels);
    job.stage_bytes += ceil_div(plan.stage_panels * tokens, 8) * kSwizzleSpan;
  }
  const int normed_bytes = norm.weight ? (tokens + 1) * inputs * sizeof(bf16) : 0;
  const Grid grid = {dim3(plan.blocks), norm.weight ? kThreads : 32 * (busy_warps + 1),
                     kSwizzleSpan + plan.stages * job.stage_bytes + normed_bytes};
  if (few_tokens) {
    launch<stream_projection_kernel<Epilogue, 1, 1>>(grid, stream, job, epilogue);
  } else if (plan.warp_rows == 8) {
    launch<stream_projection_kernel<Epilogue, 2, 1>>(grid, stream, job, epilogue);
  } else {
    launch<stream_projection_kernel<Epilogue, 2, 2>>(grid, stream, job, epilogue);
  }
}

}  // namespace

void stream_projection(const Projection& projection, Norm norm, const Output& output,
                       const StreamPlan& plan, cudaStream_t stream) {
  with_epilogue(output, projection.outputs, [&](const auto& epilogue) {
    launch_projection(projection, norm, epilogue, plan, stream);
  });
}

}  // namespace pelton
