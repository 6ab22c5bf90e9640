// quant_gemm_sm90: epilogue(rms_norm(x) @ weight.T) on Hopper, for quantized weights. Either the
//         weights are dequantized to bf16, or they are FP8 and x is rounded to FP8 too.
// Shapes: x [T, K], weight [N, K] as quant_layout.cuh has it; K % 64 == 0, N % 16 == 0. The kernel
//         norms or rounds only one token; quantize_rows does so for more. With groups of rows,
//         each tile of them takes its own expert's weights.
// Layout: persistent blocks share out tiles. Weights are wgmma's rows, which it takes from
//         registers, and tokens are its columns. Each warp of one or two warpgroups takes a strip,
//         or half of one where that gives more multiprocessors work. Two threads feed a pipeline
//         by TMA, one with weights and one with x. The first goes on to prefetch the next GEMM's.
// Sum:    see quant_mma.cuh. Dequantized weights give the bits of the dense GEMMs, unless the K
//         loop is split. Each half of its tiles of 128 inputs is then summed apart, by one block or
//         by a pair, and the two are added. NVFP4's row scale comes last.
// Bound:  reading the weights; with few outputs, the latency of the K loop; with many tokens, the
//         tensor cores and L2.
#include "attention/kv_prefetch.cuh"
#include "gemm/epilogues.cuh"
#include "gemm/quant/quant_mma.cuh"
#include "gemm/quant/split_sums.cuh"

namespace pelton {
namespace {

using namespace quant_sm90;

// The longest tiles need the registers that a whole warpgroup of producers can lend.
constexpr int kMostTokens = 256;

__host__ __device__ constexpr int producer_threads(int tokens) {
  return tokens == kMostTokens ? kGroupThreads : 64;
}

// The epilogue takes 16 tokens at a time.
__host__ __device__ constexpr int width_of(int tokens) { return tokens < 16 ? 16 : tokens; }

#if PELTON_HOPPER

// Lanes exchange their sums, so that each has the same 8 neighbouring outputs of several
// tokens.
template <int kBlocks, int kRows>
class TileWriter {
 public:
  __device__ TileWriter(const Job& job, const Output& output, const Tile& tile)
      : output_(output), tile_(tile), columns_(job.gemm.outputs) {}

  // Where the K loop is short, the epilogue's loads should not come after it.
  __device__ void prefetch() const {
    if (kRuns > 2 || output_.kind != Output::kHeads) return;
    const HeadColumn place(output_.heads, min(column(), columns_ - 8));
    for (int run = 0; run < kRuns; ++run) {
      const int row = tile_.first_token + min(token(run), tile_.tokens - 1);
      prefetch_line(output_.heads.cache_rows + row);
      prefetch_line(place.cos_sin(output_.heads, output_.heads.positions[row]) + place.index / 2);
    }
  }

  __device__ void write(const float (&sums)[kBlocks][4]) const {
    Pack runs[kRuns];
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const float* both = sums[i / 2] + i % 2;
      runs[i / 4].pairs[i % 4] = kRows == 2 ? pack(both[0], both[2]) : with_neighbour(both[0]);
    }
#pragma unroll
    for (Pack& run : runs) run = transposed<4>(run);
    if (column() >= columns_ || threadIdx.x % 32 >= 16 * kRows) return;
    with_epilogue(output_, columns_, [&](const auto& epilogue) {
      finish(for_expert(epilogue, tile_.expert_row), runs);
    });
  }

 private:
  static constexpr int kRuns = kBlocks / 2, kAtOnce = kRuns < 4 ? kRuns : 4;

  __device__ static int token(int run) {
    return run * 16 + (threadIdx.x & 8) + threadIdx.x % 4 * 2 + threadIdx.x / 4 % 2;
  }

  // Gives the first half of a warp the pairs that it would have had with two rows to a lane.
  __device__ static uint32_t with_neighbour(float sum) {
    const int source = threadIdx.x / 4 * 8 + threadIdx.x % 4;
    return pack(__shfl_sync(kAllLanes, sum, source), __shfl_sync(kAllLanes, sum, source + 4));
  }

  __device__ int column() const { return tile_.output + threadIdx.x * kRows / 32 * 8; }

  template <class Epilogue>
  __device__ void finish(const Epilogue& epilogue, const Pack (&runs)[kRuns]) const {
    decltype(epilogue.row(0)) rows[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      rows[run] = epilogue.row(tile_.first_token + min(token(run), tile_.tokens - 1));
    }
#pragma unroll
    for (int first = 0; first < kRuns; first += kAtOnce) {
      typename Epilogue::template Fetched<4> fetched[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) epilogue.fetch(rows[first + i], column(), fetched[i]);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (token(first + i) < tile_.tokens) {
          epilogue.finish(rows[first + i], column(), fetched[i], runs[first + i]);
        }
      }
    }
  }

  const Output& output_;
  const Tile& tile_;
  int columns_;
};

// Leaves the one row of x before the pipeline, and its scale at `scale`.
template <bool kRounds>
__device__ void stage_row(const Job& job, const Pipeline& pipeline, int threads, uint32_t scale) {
  const uint32_t memory = pipeline.buffers - job.staged_bytes;
  const StagedRow row(memory, job.gemm.weight.columns, job.gemm.norm, threads);
  wait_for_inputs();
  row.load(job.gemm.x.data);
  if constexpr (kRounds) {
    *shared_pointer<float>(scale) = row.round(
        [&](int column, Pack run) { *shared_pointer<Pack>(swizzle(memory + column)) = run; });
  }
  fence_async_proxy();
  row.sync();
}

template <int kBlocks>
__device__ void scale_tokens(float (&sums)[kBlocks][4], uint32_t scales) {
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const float2 two = shared_pointer<float2>(scales)[block * 4 + threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[block][i] = __fmul_rn(sums[block][i], i % 2 ? two.y : two.x);
  }
  __syncwarp();
}

template <Coding kCoding, int kTokens, int kRows, int kBlocks>
__device__ void multiply_split(const Job& job, Split split, Reader<kRows>& reader,
                               float (&sums)[kBlocks][4]) {
  const auto multiply = [&](auto records) {
    if constexpr (kTokens == kWarpTokens) {
      multiply_by_warps<kCoding, decltype(records)::value>(split, reader, sums[0]);
    } else {
      multiply_dequantized<kCoding, decltype(records)::value>(split, reader, sums);
    }
  };
  if constexpr (kCoding == Coding::kNvfp4) {
    multiply(std::integral_constant<int, 2>());
  } else if (kRows == 2 && (kCoding == Coding::kMxfp4 || job.gemm.weight.group % kTileK)) {
    multiply(std::integral_constant<int, 4>());
  } else {
    multiply(std::integral_constant<int, 1>());
  }
}

// Returns whether this block has the tile's whole sums.
template <Coding kCoding, int kTokens, int kBlocks>
__device__ bool multiply_splits(const Job& job, Reader<2>& reader, const SumExchange& exchange,
                                float (&sums)[kBlocks][4]) {
  const bool takes_both = job.split_k_tiles < job.k_tiles && job.walk.cluster == 1;
  KeptSums<kBlocks> kept;
  for_each_split(job, [&](Split split) {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) sums[i / 4][i % 4] = 0;
    multiply_split<kCoding, kTokens>(job, split, reader, sums);
    if (takes_both && !split.first) kept.keep(sums);
  });
  if (takes_both) kept.add(sums);
  if (kTokens == kMostTokens || job.walk.cluster == 1) return true;
  if (cluster_rank(job.walk)) {
    exchange.send(sums);
    return false;
  }
  exchange.receive(sums);
  return true;
}

template <int kBlocks>
__device__ void scale_rows(float (&sums)[kBlocks][4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) {
    sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y);
  }
}

template <Coding kCoding, bool kRounds, int kTokens, int kRows>
__device__ void consume(const Job& job, const Pipeline& pipeline, Barrier sums_arrived,
                        const Output& output, int threads) {
  const int lane = threadIdx.x % 32;
  const auto past_stages = [&] { return pipeline.buffers + job.stages * job.stage_bytes; };
  const auto own_scales = [&] {
    return past_stages() + threadIdx.x / 32 * kTokens * sizeof(float);
  };
  Reader<kRows> reader(job, pipeline);
  bool is_staged = kTokens > 16 || !job.staged_bytes;
  for_each_tile<true>(job, [&](const Tile& tile) {
    const TileWriter<width_of(kTokens) / 8, kRows> writer(job, output, tile);
    writer.prefetch();
    [[maybe_unused]] float2 row_scales;
    if constexpr (kCoding == Coding::kNvfp4) {
      const int strip = (tile.expert_row + tile.output) / kStripRows + threadIdx.x / 32;
      row_scales = row_scales_of(job.gemm.weight, strip);
    }
    if (!is_staged) stage_row<kRounds>(job, pipeline, threads, own_scales());
    is_staged = true;
    wait_for_inputs();
    float sums[width_of(kTokens) / 8][4] = {};
    if constexpr (kRounds) {
      for (int token = 4 * lane; !job.staged_bytes && token < tile.tokens; token += 4 * 32) {
        copy_async(own_scales() + token * sizeof(float),
                   job.gemm.x_scales + tile.first_token + token);
      }
      multiply_in_fp8(job, reader, sums);
      scale_tokens(sums, own_scales());
    } else if constexpr (piece_chunks(kCoding) == 1) {
      multiply_split<kCoding, kTokens>(job, {0, job.k_tiles}, reader, sums);
    } else {
      const SumExchange exchange = {sums_arrived, past_stages(), threads};
      if (!multiply_splits<kCoding, kTokens>(job, reader, exchange, sums)) return;
    }
    if constexpr (kCoding == Coding::kNvfp4) scale_rows(sums, row_scales);
    writer.write(sums);
  });
  wait_for_inputs();  // even with no tile, kernels must finish in order
}

#endif

// The warpgroups that multiply, then a warp for weights and one for x.
template <Coding kCoding, bool kRounds, int kTokens, int kRows>
__global__ void __launch_bounds__(32 * kMostWarps + producer_threads(kTokens), kTokens > 32 ? 1 : 2)
    quant_gemm_sm90_kernel(const __grid_constant__ Job job, const __grid_constant__ Output output) {
#if PELTON_HOPPER
  __shared__ uint64_t barriers[3][kMaxStages], exchange_barrier;
  const Barrier sums_arrived = {shared_address(&exchange_barrier)};
  const Pipeline pipeline = {Barriers(barriers[0]), Barriers(barriers[1]), Barriers(barriers[2]),
                             dynamic_shared_memory() + job.staged_bytes};
  const int warp = uniform(threadIdx.x / 32), warps = job.tile_outputs / (8 * kRows);
  // The next kernel may read the groups as soon as it starts.
  const bool awaits_groups = job.gemm.groups.tiles && !job.gemm.groups.settled;
  if (!awaits_groups && !output.shares_x) let_next_kernel_start();
  if (blockIdx.x >= job.walk.clusters * job.walk.cluster) return wait_for_inputs();
  if (threadIdx.x < kMaxStages) {
    pipeline.weights_full[threadIdx.x].init(1);
    pipeline.x_full[threadIdx.x].init(1);
    pipeline.empty[threadIdx.x].init(warps);
    if (threadIdx.x == 0 && job.walk.cluster > 1) {
      sums_arrived.init(1);
      sums_arrived.arrive_expecting(job.tile_outputs * width_of(kTokens) * sizeof(float));
    }
    fence_async_proxy();
  }
  if (warp == warps) {
    prefetch_map(job.piece_map);
    prefetch_map(job.record_map);
  }
  __syncthreads();
  if (piece_chunks(kCoding) == 2 && job.walk.cluster > 1) sync_cluster();
  if (awaits_groups) {
    wait_for_inputs();
    let_next_kernel_start();
  }
  if (warp < warps) {
    if constexpr (kTokens == kMostTokens) grow_registers<232>();
    consume<kCoding, kRounds, kTokens, kRows>(job, pipeline, sums_arrived, output, 32 * warps);
  } else {
    if constexpr (kTokens == kMostTokens) shrink_registers<40>();
    if (warp == warps) {
      if (elect_one()) produce_weights(job, pipeline);
    } else if (warp == warps + 1) {
      if (output.shares_x) {
        wait_for_inputs();
        let_next_kernel_start();
      }
      if (!job.staged_bytes && elect_one()) produce_x(job, pipeline);
      __syncwarp();
      prefetch_kv(output.kv_prefetch, output.heads.kv);
    }
  }
#endif
}

template <Coding kCoding, bool kRounds, int kTokens, int kRows = 2>
void launch_tiles(const QuantGemm& gemm, const Output& output, const QuantPlan& plan) {
  const int threads = 32 * plan.tile_outputs / (8 * kRows) + producer_threads(kTokens);
  // As in dense_gemm_sm90, every multiprocessor gets a block.
  const int blocks = device().multiprocessors * plan.residents / plan.cluster * plan.cluster;
  const Grid grid = {dim3(blocks), threads, kSwizzleSpan + plan.shared_bytes, plan.cluster};
  launch<quant_gemm_sm90_kernel<kCoding, kRounds, kTokens, kRows>>(
      grid, make_job(gemm, plan, width_of(kTokens)), output);
}

template <Coding kCoding, bool kRounds, class... Args>
void launch_sized(const QuantPlan& plan, const Args&... args) {
  if constexpr (!kRounds && piece_chunks(kCoding) == 1) {
    if (plan.tile_outputs == kHalvedOutputs) {
      return plan.tile_tokens <= 16 ? launch_tiles<kCoding, kRounds, 16, 1>(args...)
                                    : launch_tiles<kCoding, kRounds, 32, 1>(args...);
    }
  }
  if constexpr (piece_chunks(kCoding) == 2) {
    if (plan.tile_tokens <= kWarpTokens)
      return launch_tiles<kCoding, kRounds, kWarpTokens>(args...);
  }
  if (plan.tile_tokens <= 16) return launch_tiles<kCoding, kRounds, 16>(args...);
  if (plan.tile_tokens <= 32) return launch_tiles<kCoding, kRounds, 32>(args...);
  if (plan.tile_tokens <= 64) return launch_tiles<kCoding, kRounds, 64>(args...);
  if constexpr (kRounds || piece_chunks(kCoding) == 2) {  // the others would have too few stages
    if (plan.tile_tokens > 128) return launch_tiles<kCoding, kRounds, kMostTokens>(args...);
  }
  launch_tiles<kCoding, kRounds, 128>(args...);
}

}  // namespace

void quant_gemm_sm90(const QuantGemm& gemm, const Output& output, const QuantPlan& plan) {
  if (output.kind == Output::kHeads && output.heads.query_norm.weight) {
    throw std::runtime_error("quant_gemm_sm90: it has no epilogue for head norms");
  }
  if (gemm.rounds) return launch_sized<Coding::kFp8, true>(plan, gemm, output, plan);
  with_coding(gemm.weight.coding,
              [&](auto coding) { launch_sized<coding(), false>(plan, gemm, output, plan); });
}

}  // namespace pelton
