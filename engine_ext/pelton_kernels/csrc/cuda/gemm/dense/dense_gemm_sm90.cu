// dense_gemm_sm90: epilogue(rms_norm(x) @ weight.T) on Hopper, for any number of tokens.
// Shapes: x [T, K], weight [N, K], bf16; K % 64 == 0, N % 32 == 0. The norm is optional, and only
//         for one token of at most 4,096 values. With groups, each tile of rows takes its own
//         expert's weights; a normed token stands for every row.
// Layout: persistent blocks share out tiles of the output. Two threads feed a pipeline by TMA, one
//         with weights and one with x; one or two warpgroups take 64 tokens each. The blocks of a
//         cluster split the loading of their weights.
// Sum:    each output is one K loop, in order: the bits of cuBLASLt without split-K.
// Bound:  reading the weights, up to some 300 tokens; then the tensor cores.
//
// Weights depend on no kernel, so the pipeline fills while the kernels before this one still run,
// and memory stays busy while they hand over their results.
#include "attention/kv_prefetch.cuh"
#include "common/wgmma.cuh"
#include "gemm/dense/dense_operands.cuh"
#include "gemm/epilogues.cuh"

namespace pelton {
namespace {

using namespace dense_sm90;

#if PELTON_HOPPER

// Those that an expert's first GEMM may have.
template <class Epilogue>
constexpr bool kGathers =
    std::is_base_of_v<GateEpilogue, Epilogue> || std::is_base_of_v<BiasEpilogue, Epilogue>;

// A lane's part of one token's row of a tile: runs of kPairs neighbouring pairs of columns.
template <class Epilogue, int kOutputs>
class RowWriter {
 public:
  static constexpr bool kLoadsMuch =
      is_wide(kOutputs) && std::is_base_of_v<HeadsEpilogue, Epilogue>;

  __device__ RowWriter(const Job& job, const Epilogue& epilogue, int token, int last_token,
                       int first_output)
      : epilogue_(epilogue),
        row_(epilogue.row(min(token, last_token))),
        first_column_(first_output + threadIdx.x % 4 * 2 * kPairs),
        columns_(job.gemm.outputs),
        present_(token <= last_token) {}

  // A narrow tile has the registers to do this before its K loop.
  __device__ void fetch_early() {
    if (kFetchesEarly && present_) fetch(0);
    if (!kFetchesEarly) epilogue_.prefetch(row_, first_column_);
    if constexpr (kHoldsBias) {
      epilogue_.fetch(row_, min(column(threadIdx.x % 32 / 4), columns_ - 8), bias_);
    }
  }

  __device__ void round(const float (&sums)[kOutputs / 8][4], int half) {
#pragma unroll
    for (int i = 0; i < kOutputs / 8; ++i) {
      uint32_t& pair = values_[i / kPairs].pairs[i % kPairs];
      pair = pack(sums[i][2 * half], sums[i][2 * half + 1]);
      if (kLoadsMuch) asm volatile("" : "+r"(pair)::"memory");
    }
  }

  __device__ void write() {
    if (!__any_sync(kAllLanes, present_)) return;
#pragma unroll
    for (int first = 0; first < kRuns; first += kAtOnce) {
      if (!kFetchesEarly) fetch(first);
      if constexpr (std::is_same_v<Epilogue, NormedHeadsEpilogue>) {
        epilogue_.finish_heads(row_, column(first), present_ ? columns_ : 0, fetched_,
                               values_ + first);
      } else {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (present_ && column(first + i) < columns_)
            epilogue_.finish(row_, column(first + i), fetched_[i], values_[first + i]);
        }
      }
    }
  }

 private:
  static constexpr int kPairs = is_wide(kOutputs) ? 4 : 1;
  static constexpr int kRuns = kOutputs / (8 * kPairs);
  using Fetched = typename Epilogue::template Fetched<kPairs>;
  // A wide tile has no registers for its bias, and loads between its stores would each stall. So
  // the warp holds it once, a run to each four lanes.
  static constexpr bool kHoldsBias = is_wide(kOutputs) && std::is_base_of_v<BiasEpilogue, Epilogue>;
  static constexpr int kAtOnce = kHoldsBias ? 1 : kRuns < 4 || sizeof(Fetched) <= 4 ? kRuns : 4;
  static constexpr bool kFetchesEarly = !is_wide(kOutputs) && kRuns == kAtOnce;

  __device__ int column(int run) const { return first_column_ + run * 8 * kPairs; }

  __device__ void fetch(int first_run) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if constexpr (kHoldsBias) {
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          const int holder = 4 * (first_run + i) + threadIdx.x % 4;
          fetched_[i].pairs[pair] = __shfl_sync(kAllLanes, bias_.pairs[pair], holder);
        }
      } else {
        epilogue_.fetch(row_, min(column(first_run + i), columns_ - 2 * kPairs), fetched_[i]);
      }
    }
  }

  const Epilogue& epilogue_;
  decltype(epilogue_.row(0)) row_;
  int first_column_, columns_;
  bool present_;
  Fetched fetched_[kAtOnce] = {};
  Pack bias_;
  Pairs<kPairs> values_[kRuns];
};

template <int kOutputs, class Epilogue>
__device__ void consume(const Job& job, const Epilogue& epilogue, const Pipeline& pipeline,
                        int group) {
  const DensePlan& plan = job.plan;
  const bool normed = !is_wide(kOutputs) && job.norm.weight;
  // A stage of narrow tiles is done in 200 cycles, so its loop can afford no loads and no sums.
  const int k_tiles = uniform(job.gemm.x.columns / kPanelWidth / plan.stage_panels);
  const int stage_panels = is_wide(kOutputs) ? 1 : uniform(plan.stage_panels),
            stages = uniform(plan.stages);
  const Operand first_weights = Operand(pipeline.buffers + job.x_bytes).settled();
  const Operand first_x = Operand(normed ? pipeline.buffers - job.normed_bytes
                                         : pipeline.buffers + group * kGroupTokens * kPanelRowBytes)
                              .settled();
  const uint32_t stage_step = Operand::step_of(job.stage_bytes);
  const uint32_t x_step = Operand::step_of(plan.tile_tokens * kPanelRowBytes);
  const bool x_streams = is_wide(kOutputs) || uniform(!normed),
             gathers = uniform(job.gemm.groups.sources != nullptr);
  const Barriers x_full = normed ? pipeline.weights_full : pipeline.x_full;
  const int released_block = threadIdx.x % kGroupThreads;
  const bool releases = released_block < uniform(plan.cluster);
  const auto release = [&](int stage) {
    if (releases) pipeline.empty[stage].arrive_in(released_block);
  };
  PipelineState place;
  bool started = false;
  for_each_tile<kOutputs, true>(job, [&](const Tile& tile) {
    if (is_wide(kOutputs) && uniform(tile.first_token + group * kGroupTokens >= tile.end_token)) {
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, place.advance(stages)) {
        pipeline.weights_full[place.stage].wait_with(x_full[place.stage], place.lap);
        sync_group(group);  // no warp may be left waiting for a stage that is filled again
        release(place.stage);
      }
      return;
    }
    const int token = tile.first_token + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int last_token = tile.end_token - 1, output = tile.output;
    using Writer = RowWriter<Epilogue, kOutputs>;
    const auto& own = for_expert(epilogue, tile.weight_row - output);
    Writer upper(job, own, token, last_token, output);
    Writer lower(job, own, token + 8, last_token, output);
    if (!started && normed) norm_into_shared(job, pipeline.buffers - job.normed_bytes);
    started = true;
    wait_for_inputs();
    upper.fetch_early();
    lower.fetch_early();

    float sums[kOutputs / 8][4] = {};
    int previous = 0;
    Operand x = first_x;
    const auto multiply_panel = [&](Operand weights) {
      begin_mmas();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma(sums, x + step * 32, weights + step * 32);
      commit_mmas();
      x = x.stepped(x_step);
    };
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, place.advance(stages)) {
      Operand weights = first_weights.stepped(place.stage * stage_step);
      if (x_streams) x = first_x.stepped(place.stage * stage_step);
      pipeline.weights_full[place.stage].wait_with(x_full[place.stage], place.lap);
      // Gathered rows come by cp.async. Here the fence has no stores of this thread to wait for.
      if (kGathers<Epilogue> && gathers) fence_async_proxy();
      multiply_panel(weights);
      wait_for_mmas<1>();
      if (k_tile > 0) release(previous);
      previous = place.stage;
#pragma unroll 1
      for (int panel = 1; panel < stage_panels; ++panel) {
        multiply_panel(weights = weights + kOutputs * kPanelRowBytes);
      }
    }
    wait_for_mmas<0>();
    pin(sums);
    release(previous);
    upper.round(sums, 0);
    if (Writer::kLoadsMuch) lower.round(sums, 1);  // which frees the registers for those loads
    upper.write();
    if (!Writer::kLoadsMuch) lower.round(sums, 1);
    lower.write();
  });
  wait_for_inputs();  // even with no tile, kernels must finish in order
}

#endif

template <class Epilogue, int kOutputs>
__global__ void __maxnreg__(is_wide(kOutputs) ? 168 : 96)
    dense_gemm_sm90_kernel(const __grid_constant__ Job job, const Epilogue epilogue) {
#if PELTON_HOPPER
  __shared__ uint64_t barriers[3][kMaxStages];
  const Pipeline pipeline = {Barriers(barriers[0]), Barriers(barriers[1]), Barriers(barriers[2]),
                             dynamic_shared_memory() + job.normed_bytes};
  // The warpgroups that multiply, then a warp for weights and one for x.
  const int warp = uniform(threadIdx.x / 32), groups = blockDim.x / kGroupThreads;
  const int weight_warp = 4 * groups;
  const bool clustered = job.plan.cluster > 1;
  // The next kernel may read the groups as soon as it starts.
  const bool awaits_groups = job.gemm.groups.tiles && !job.gemm.groups.settled;
  if (!awaits_groups && !job.shares_x) let_next_kernel_start();
  if (blockIdx.x >= job.walk.clusters * job.walk.cluster) return wait_for_inputs();
  if (threadIdx.x < kMaxStages) {
    pipeline.weights_full[threadIdx.x].init(1);
    pipeline.x_full[threadIdx.x].init(job.gemm.groups.sources ? 32 : 1);
    pipeline.empty[threadIdx.x].init(groups * job.plan.cluster);
    fence_async_proxy();
  }
  if (warp == weight_warp) prefetch_map(job.weight_map);
  if (clustered) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (awaits_groups) {
    wait_for_inputs();
    let_next_kernel_start();
  }
  if (warp < weight_warp) {
    consume<kOutputs>(job, epilogue, pipeline, warp / 4);
  } else if (warp == weight_warp) {
    PipelineState place;
    const bool elected = elect_one();
    if (elected) place = produce_weights<kOutputs>(job, pipeline);
    __syncwarp();
    if constexpr (std::is_base_of_v<HeadsEpilogue, Epilogue>) {
      prefetch_kv(job.kv_prefetch, epilogue.heads.kv);
    }
    // An arrival from the other block faults if this one has ended.
    if (elected && clustered) wait_until_empty(pipeline.empty, job.plan.stages, place);
  } else if (job.gemm.groups.sources) {
    if constexpr (kGathers<Epilogue>) gather_x<kOutputs>(job, pipeline);
  } else if (!job.norm.weight) {
    if (job.shares_x) {
      wait_for_inputs();
      let_next_kernel_start();
    }
    if (elect_one()) produce_x<kOutputs>(job, pipeline);
  }
#endif
}

template <int kOutputs, class Epilogue>
void launch_tiles(const Job& job, const Epilogue& epilogue) {
  const DensePlan& plan = job.plan;
  const int groups = ceil_div(plan.tile_tokens, kGroupTokens);
  // Every multiprocessor gets a block, if only to hold its place. One left empty would take two
  // blocks of the next kernel, which would then finish last.
  const int blocks = device().multiprocessors / plan.cluster * plan.cluster;
  const Grid grid = {dim3(blocks), groups * kGroupThreads + kProducerThreads,
                     kSwizzleSpan + plan.shared_bytes, plan.cluster};
  launch<dense_gemm_sm90_kernel<Epilogue, kOutputs>>(grid, job, epilogue);
}

}  // namespace

bool has_sm90_kernels() { return device().hopper; }

void dense_gemm_sm90(const DenseGemm& gemm, Norm norm, const Output& output,
                     const DensePlan& plan) {
  const Job job = make_job(gemm, norm, plan, output);
  if (gemm.groups.sources && output.kind != Output::kGate && output.kind != Output::kActivate &&
      output.kind != Output::kPointwise) {
    throw std::runtime_error("dense_gemm_sm90: only a GEMM with an activation gathers its rows");
  }
  if (output.kind == Output::kHeads && output.heads.query_norm.weight) {
    const NormedHeadsEpilogue epilogue = {{output.heads}};
    if (!is_wide(plan.tile_outputs) || output.heads.bias) {
      throw std::runtime_error("dense_gemm_sm90: head norms need wide tiles, and no bias");
    }
    return plan.tile_outputs == 128 ? launch_tiles<128>(job, epilogue)
                                    : launch_tiles<256>(job, epilogue);
  }
  const auto start = [&](const auto& epilogue) {
    switch (job.plan.tile_outputs) {
      case 16:
        return launch_tiles<16>(job, epilogue);
      case 32:
        return launch_tiles<32>(job, epilogue);
      case 64:
        return launch_tiles<64>(job, epilogue);
      case 128:
        return launch_tiles<128>(job, epilogue);
      case 256:
        return launch_tiles<256>(job, epilogue);
    }
    throw std::runtime_error("dense_gemm_sm90: no kernel for tiles of this width");
  };
  if (output.kind != Output::kPointwise) return with_epilogue(output, gemm.outputs, start);
  with_function(output.function, [&](auto function) {
    const BiasEpilogue biased = {{output.data, gemm.outputs}, output.bias};
    start(PointwiseEpilogue<decltype(function)>{biased, function});
  });
}

}  // namespace pelton
