// quant_gemm_sm80: epilogue(x @ weight.T) for quantized weights, on cards other than Hopper.
// Shapes: x [T, K] bf16, weight [N, K] as quant_layout.cuh has it; K % 64 == 0, N % 16 == 0. With
//         groups of rows, each tile of them takes its own expert's weights.
// Layout: weights are the rows of mma, so they are dequantized straight into its operand in
//         registers. Tokens are its columns. A warp takes one strip or two against up to 64
//         tokens. One more warp feeds a pipeline with weights, and another with x.
// Sum:    each output is one K loop, in order, as in the dense GEMMs.
// Bound:  reading the weights; with few outputs, the latency of the K loop.
#include <algorithm>

#include "gemm/epilogues.cuh"
#include "gemm/quant/quant_layout.cuh"

namespace pelton {
namespace {

using namespace quant;

constexpr int kMostWarps = 8;  // that multiply
constexpr int kMostStages = 16;

struct Job {
  Matrix x;
  QuantMatrix weight;
  int outputs;
  Groups groups;
  QuantSm80Plan plan;
  int stages;
};

// A stage has panels of x, then each strip's pieces, then each strip's record for every chunk.
template <Coding kCoding, int kTokens>
struct Stage {
  static constexpr int kWarpStrips = kTokens > 32 ? 2 : 1;
  static constexpr int kPieces = 4 / kWarpStrips;
  static constexpr int kChunks = kPieces * piece_chunks(kCoding);
  static constexpr int kPanels = kChunks * kChunkInputs / kPanelWidth;
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes;

  int strips;

  __host__ __device__ explicit Stage(const QuantSm80Plan& plan)
      : strips(plan.warps * kWarpStrips) {}

  __host__ __device__ static int piece(int strip, int index) {
    return kPanels * kPanelBytes + (strip * kPieces + index) * kPieceBytes;
  }

  __host__ __device__ int record(int strip, int chunk) const {
    return piece(strips, 0) + (strip * kChunks + chunk) * kMostRecordBytes;
  }

  __host__ __device__ int bytes() const {
    return ceil_div(record(strips, 0), kSwizzleSpan) * kSwizzleSpan;
  }
};

struct Pipeline {
  Barriers full, empty;
  uint32_t buffers;
  int stage_bytes, stages, k_tiles;

  // Calls copy(k_tile, address) for each K tile, by a whole warp.
  template <class Copy>
  __device__ void fill(Copy copy) const {
    PipelineState place;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, place.advance(stages)) {
      empty[place.stage].wait(place.lap ^ 1);
      copy(k_tile, buffers + place.stage * stage_bytes);
      full[place.stage].arrive_after_copies();
    }
    commit_copies();
    wait_for_copies<0>();
  }
};

// A block's part of the GEMM.
struct Tile {
  int first_token, tokens;
  int first_strip;    // of the outputs
  int strips_before;  // those of earlier experts
};

// Past the last input, both operands are zeros.
template <class S>
__device__ void produce_weights(const Job& job, const Tile& tile, const Pipeline& pipeline) {
  const QuantMatrix& weight = job.weight;
  const S stage(job.plan);
  const int lane = threadIdx.x % 32, chunk = lane / 4, offset = lane % 4 * 16;
  const int strips = min(stage.strips, job.outputs / kStripRows - tile.first_strip);
  pipeline.fill([&](int k_tile, uint32_t target) {
    const int first_piece = k_tile * S::kPieces, pieces = strip_pieces(weight) - first_piece;
    const int group = min(group_of(weight, k_tile * S::kChunks + chunk), weight.groups - 1);
    const bool in_row = chunk < pieces * piece_chunks(weight.coding);
    for (int i = 0; i < strips; ++i) {
      const int strip = tile.strips_before + tile.first_strip + i;
      const Pack* first = piece_of(weight, strip, first_piece) + lane;
#pragma unroll
      for (int p = 0; p < S::kPieces; ++p) {
        copy_async(target + S::piece(i, p) + lane * 16, p < pieces ? first + p * 32 : first,
                   p < pieces);
      }
      if (chunk < S::kChunks && offset < weight.record_bytes) {
        copy_async(target + stage.record(i, chunk) + offset,
                   record_of(weight, strip, group) + offset, in_row);
      }
    }
  });
}

template <class S, int kTokens>
__device__ void produce_x(const Job& job, const Tile& tile, const Pipeline& pipeline) {
  constexpr int kRowsAtOnce = 4;
  const int line = threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
  const int* sources = job.groups.sources;
  const bf16* rows[kTokens / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
    const int token = tile.first_token + min(line + i * kRowsAtOnce, tile.tokens - 1);
    const int64_t row = sources ? __ldcg(sources + token) : token;
    rows[i] = job.x.data + row * job.x.columns + piece * 8;
  }
  pipeline.fill([&](int k_tile, uint32_t target) {
#pragma unroll
    for (int panel = 0; panel < S::kPanels; ++panel) {
      const int column = (k_tile * S::kPanels + panel) * kPanelWidth;
      const bool in_row = column < job.x.columns;
#pragma unroll
      for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
        const int token = line + i * kRowsAtOnce;
        const uint32_t place =
            panel * S::kPanelBytes + swizzle(token * kPanelRowBytes + piece * 16);
        if (token < tile.tokens)
          copy_async(target + place, rows[i] + (in_row ? column : 0), in_row);
      }
    }
  });
}

// The sums of tokens that a tile lacks come from whatever the stage holds, and are dropped.
template <Coding kCoding, class S, int kBlocks>
__device__ void multiply_stage(const Job& job, uint32_t buffer,
                               float (&sums)[S::kWarpStrips][kBlocks][4]) {
  constexpr int kPieceChunks = piece_chunks(kCoding);
  const S stage(job.plan);
  const int lane = threadIdx.x % 32, first_strip = threadIdx.x / 32 * S::kWarpStrips;
  const uint32_t x_lane = swizzle(lane % 8 * kPanelRowBytes + lane / 8 * 16);
  Pack pieces[S::kWarpStrips];
#pragma unroll
  for (int chunk = 0; chunk < S::kChunks; ++chunk) {
    Fragment x[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      load_matrices(x[block], buffer + chunk / 2 * S::kPanelBytes + block * kSwizzleSpan +
                                  (x_lane ^ chunk % 2 * 64));
    }
#pragma unroll
    for (int i = 0; i < S::kWarpStrips; ++i) {
      if (chunk % kPieceChunks == 0) {
        pieces[i] =
            shared_pointer<Pack>(buffer + S::piece(first_strip + i, chunk / kPieceChunks))[lane];
      }
      const Dequantizer<kCoding> dequantizer(
          shared_pointer<char>(buffer + stage.record(first_strip + i, chunk)),
          job.weight.record_bytes);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        Fragment weights;
        dequantizer.dequantize(weights, pieces[i], chunk % kPieceChunks * 2 + step);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          mma(sums[i][block], weights, x[block][2 * step], x[block][2 * step + 1]);
        }
      }
    }
  }
}

// A warp's sums are for 16 columns, two to a lane, and for blocks of 8 tokens.
template <class Epilogue, int kBlocks>
__device__ void finish_strip(const Epilogue& epilogue, const Tile& tile, int first_column,
                             const float (&sums)[kBlocks][4]) {
  constexpr int kAtOnce = kBlocks < 4 ? 2 * kBlocks : 8;  // tokens, whose loads overlap
  const int column = first_column + threadIdx.x % 32 / 4 * 2;
  const auto token = [](int i) -> int { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; };
#pragma unroll
  for (int first = 0; first < 2 * kBlocks; first += kAtOnce) {
    decltype(epilogue.row(0)) rows[kAtOnce];
    typename Epilogue::template Fetched<1> fetched[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      rows[i] = epilogue.row(tile.first_token + min(token(first + i), tile.tokens - 1));
      epilogue.fetch(rows[i], column, fetched[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* both = sums[(first + i) / 2] + i % 2;
      if (token(first + i) < tile.tokens) {
        epilogue.finish(rows[i], column, fetched[i], Pairs<1>{pack(both[0], both[2])});
      }
    }
  }
}

// The sums are rounded first, as they are where cuBLAS runs the GEMM.
template <int kBlocks>
__device__ void scale_rows(float (&sums)[kBlocks][4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    float* both = sums[i / 2] + i % 2;
    const float2 rounded = unpack(pack(both[0], both[2]));
    both[0] = __fmul_rn(rounded.x, scales.x);
    both[2] = __fmul_rn(rounded.y, scales.y);
  }
}

template <Coding kCoding, int kTokens>
__device__ void consume(const Job& job, const Tile& tile, const Pipeline& pipeline,
                        const Output& output) {
  using S = Stage<kCoding, kTokens>;
  float sums[S::kWarpStrips][kTokens / 8][4] = {};
  PipelineState place;
#pragma unroll 1
  for (int k_tile = 0; k_tile < pipeline.k_tiles; ++k_tile, place.advance(pipeline.stages)) {
    pipeline.full[place.stage].wait(place.lap);
    multiply_stage<kCoding, S>(job, pipeline.buffers + place.stage * pipeline.stage_bytes, sums);
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.empty[place.stage].arrive();
  }
#pragma unroll
  for (int i = 0; i < S::kWarpStrips; ++i) {
    const int column = (tile.first_strip + threadIdx.x / 32 * S::kWarpStrips + i) * kStripRows;
    if (column >= job.outputs) return;
    if constexpr (kCoding == Coding::kNvfp4) {
      scale_rows(sums[i], row_scales_of(job.weight, tile.strips_before + column / kStripRows));
    }
    with_epilogue(output, job.outputs, [&](const auto& epilogue) {
      finish_strip(for_expert(epilogue, tile.strips_before * kStripRows), tile, column, sums[i]);
    });
  }
}

template <Coding kCoding, int kTokens>
__global__ void __launch_bounds__(32 * (kMostWarps + 2), kTokens > 32 ? 1 : 2)
    quant_gemm_sm80_kernel(const __grid_constant__ Job job, const __grid_constant__ Output output) {
#if !PELTON_HOPPER
  using S = Stage<kCoding, kTokens>;
  __shared__ uint64_t barriers[2][kMostStages];
  const S stage(job.plan);
  const Pipeline pipeline = {Barriers(barriers[0]),
                             Barriers(barriers[1]),
                             dynamic_shared_memory(),
                             stage.bytes(),
                             job.stages,
                             ceil_div(job.x.columns, S::kChunks * kChunkInputs)};
  if (threadIdx.x < kMostStages) {
    pipeline.full[threadIdx.x].init(2 * 32);
    pipeline.empty[threadIdx.x].init(job.plan.warps);
  }
  __syncthreads();
  uint2 listed = {0, unsigned(job.x.rows)};
  if (job.groups.tiles)
    listed = __ldcg(reinterpret_cast<const uint2*>(job.groups.tiles + blockIdx.z));
  const int skipped = blockIdx.x * kTokens, rows = listed.y & 0xffff, expert = listed.y >> 16;
  const Tile tile = {int(listed.x) + skipped, min(kTokens, rows - skipped),
                     int(blockIdx.y) * stage.strips, expert * (job.outputs / kStripRows)};
  const int warp = uniform(threadIdx.x / 32);
  if (tile.tokens <= 0) return;
  if (warp < job.plan.warps) {
    consume<kCoding, kTokens>(job, tile, pipeline, output);
  } else if (warp == job.plan.warps) {
    produce_weights<S>(job, tile, pipeline);
  } else {
    produce_x<S, kTokens>(job, tile, pipeline);
  }
#endif
}

template <Coding kCoding, int kTokens>
void launch_tiles(Job job, const Output& output) {
  const QuantSm80Plan& plan = job.plan;
  const Stage<kCoding, kTokens> stage(plan);
  job.stages = std::clamp(plan.shared_bytes / stage.bytes(), 2, kMostStages);
  const dim3 blocks(ceil_div(plan.most_rows, kTokens),
                    ceil_div(job.outputs / kStripRows, stage.strips),
                    job.groups.tiles ? job.groups.most_tiles : 1);
  launch<quant_gemm_sm80_kernel<kCoding, kTokens>>(
      {blocks, 32 * (plan.warps + 2), kSwizzleSpan + job.stages * stage.bytes()}, job, output);
}

}  // namespace

void quant_gemm_sm80(const Matrix& x, const QuantMatrix& weight, int experts, const Groups& groups,
                     const Output& output, const QuantSm80Plan& plan) {
  const Job job = {x, weight, weight.rows / experts, groups, plan};
  if (x.columns != weight.columns || x.columns % kPanelWidth || job.outputs % kStripRows ||
      plan.most_rows > UINT16_MAX || plan.warps > kMostWarps ||
      (output.kind == Output::kHeads && output.heads.query_norm.weight)) {
    throw std::runtime_error("quant_gemm_sm80: the plan does not fit the shapes");
  }
  with_coding(weight.coding, [&](auto coding) {
    if (plan.tile_tokens == 8) return launch_tiles<coding(), 8>(job, output);
    if (plan.tile_tokens == 16) return launch_tiles<coding(), 16>(job, output);
    if (plan.tile_tokens == 32) return launch_tiles<coding(), 32>(job, output);
    launch_tiles<coding(), 64>(job, output);
  });
}

}  // namespace pelton
