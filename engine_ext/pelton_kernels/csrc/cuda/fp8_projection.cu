// fp8_projection: epilogue(x @ weight.T) with both operands in FP8, on Hopper's tensor cores.
// round_rows:     x as that kernel takes it: each row over a scale of its own, its peak / 448.
// Shapes: x [T, K], weight [N, K] as packed.cuh has it, in groups of a multiple of 128 or whole
//         rows; K % 64 == 0, N % 16 == 0.
// Layout: a piece of weights is wgmma's first operand as it stands, and tokens are its columns.
//         Rounded x is kept as [K / 128, T, 128]: swizzled panels, with the inputs in the pieces'
//         order. One warp feeds a ring with weights and another with x, by plain bulk copies.
// Sum:    the tensor cores keep few bits of a running FP8 sum, so they take 128 inputs at a time.
//         Those sums are scaled and added in float32, in order, for any number of tokens.
// Bound:  reading the weights, up to some 300 tokens; then the tensor cores and L2.
#include <algorithm>

#include "epilogues.cuh"
#include "packed.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace pelton {
namespace {

using namespace packed;

constexpr int kTurnInputs = kPanelRowBytes;
constexpr int kTurnPieces = kTurnInputs / kChunkInputs;
constexpr int kMostStages = 16;
constexpr int kRoundingThreads = 256;

struct Job {
  RoundedRows x;
  PackedMatrix weight;
  int strips;  // of a block
  int stages, stage_bytes;
};

// A stage has a panel of x, then each strip's pieces, then each strip's record.
__host__ __device__ constexpr int pieces_at(int tile_tokens, int strip) {
  return tile_tokens * kPanelRowBytes + strip * kTurnPieces * kPieceBytes;
}

__host__ __device__ constexpr int record_at(int tile_tokens, int strips, int strip) {
  return pieces_at(tile_tokens, strips) + strip * kMostRecordBytes;
}

// One block per row, and a thread for 16 inputs at a time.
__global__ void round_rows_kernel(const Matrix x, const RoundedRows out) {
#if PELTON_HOPPER
  __shared__ float peaks[kRoundingThreads / 32];
  let_next_kernel_start();
  wait_for_inputs();
  const bf16* row = static_cast<const bf16*>(x.data) + int64_t(blockIdx.x) * x.columns;
  float peak = 0;
  for (int column = threadIdx.x * 8; column < x.columns; column += kRoundingThreads * 8) {
    for (uint32_t pair : load_pack(row + column).pairs) {
      peak = fmaxf(peak, fmaxf(fabsf(unpack(pair).x), fabsf(unpack(pair).y)));
    }
  }
  peaks[threadIdx.x / 32] = max_lanes(peak);
  __syncthreads();
  peak = max_lanes(peaks[threadIdx.x % (kRoundingThreads / 32)]);
  const float scale = fmaxf(__fmul_rn(peak, 1.0f / 448), 1e-30f), inverse = __frcp_rn(scale);
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
  const int padded = ceil_div(x.columns, kTurnInputs) * kTurnInputs;
  for (int column = threadIdx.x * 16; column < padded; column += kRoundingThreads * 16) {
    Pack halves[2] = {}, rounded = {};
    if (column < x.columns)
      halves[0] = load_pack(row + column), halves[1] = load_pack(row + column + 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto [low, high] = unpack(halves[i % 2].pairs[i / 2]);
      rounded.pairs[i / 2] |= uint32_t(to_fp8({__fmul_rn(low, inverse), __fmul_rn(high, inverse)}))
                              << i % 2 * 16;
    }
    const int64_t line = int64_t(column / kTurnInputs) * x.rows + blockIdx.x;
    const int place = (column % kTurnInputs) ^ (blockIdx.x % 8 * 16);
    *reinterpret_cast<Pack*>(out.bytes + line * kPanelRowBytes + place) = rounded;
  }
#endif
}

#if PELTON_HOPPER

struct Ring {
  Barriers full, empty;
  uint32_t buffers;
};

// Calls visit(turn, its place in the ring, its stage's address).
template <class Visit>
__device__ void for_each_turn(const Job& job, const Ring& ring, Visit visit) {
  RingCursor place;
#pragma unroll 1
  for (int turn = 0; turn * kTurnInputs < job.weight.columns; ++turn, place.advance(job.stages)) {
    visit(turn, place, ring.buffers + place.stage * job.stage_bytes);
  }
}

// A lane for each strip.
template <int kTokens>
__device__ void produce_weights(const Job& job, const Ring& ring) {
  const PackedMatrix& weight = job.weight;
  const int lane = threadIdx.x % 32, strip = blockIdx.y * job.strips + lane;
  const int strips = min(job.strips, weight.rows / kStripRows - int(blockIdx.y) * job.strips);
  for_each_turn(job, ring, [&](int turn, RingCursor place, uint32_t stage) {
    const int first = turn * kTurnPieces;
    const int bytes = min(kTurnPieces, strip_pieces(weight) - first) * kPieceBytes;
    const Barrier full = ring.full[place.stage];
    ring.empty[place.stage].wait(place.lap ^ 1);
    if (lane == 0) full.arrive_expecting(strips * (bytes + kMostRecordBytes));
    __syncwarp();
    if (lane >= strips) return;
    load_bytes(stage + pieces_at(kTokens, lane), piece_of(weight, strip, first), bytes, full);
    load_bytes(stage + record_at(kTokens, job.strips, lane),
               record_of(weight, strip, group_of(weight, first)), kMostRecordBytes, full);
  });
}

template <int kTokens>
__device__ void produce_x(const Job& job, const Ring& ring) {
  const int first = blockIdx.x * kTokens, bytes = min(kTokens, job.x.rows - first) * kPanelRowBytes;
  wait_for_inputs();
  for_each_turn(job, ring, [&](int turn, RingCursor place, uint32_t stage) {
    const int64_t line = int64_t(turn) * job.x.rows + first;
    ring.empty[place.stage].wait(place.lap ^ 1);
    ring.full[place.stage].arrive_expecting(bytes);
    load_bytes(stage, job.x.bytes + line * kPanelRowBytes, bytes, ring.full[place.stage]);
    // So that every wait of those that multiply is watched.
    if ((turn + 1) * kTurnInputs >= job.weight.columns) ring.empty[place.stage].wait(place.lap);
  });
}

// The sums of tokens and strips that a tile lacks come from whatever the stage holds, and are
// dropped.
template <int kTokens, int kWarpStrips>
__device__ void consume(const Job& job, const Ring& ring, const Output& output) {
  constexpr int kBlocks = kTokens / 8;
  const int lane = threadIdx.x % 32, first_strip = (threadIdx.x - kGroupThreads) / 32 * kWarpStrips;
  float totals[kWarpStrips][kBlocks][4] = {}, sums[kBlocks][4] = {};
  wait_for_inputs();
  for_each_turn(job, ring, [&](int turn, RingCursor place, uint32_t stage) {
    const int present = strip_pieces(job.weight) - turn * kTurnPieces;
    ring.full[place.stage].wait_watched(place.lap);
#pragma unroll
    for (int i = 0; i < kWarpStrips; ++i) {
      const Pack* stored = shared_pointer<Pack>(stage + pieces_at(kTokens, first_strip + i)) + lane;
      Pack pieces[kTurnPieces];
#pragma unroll
      for (int p = 0; p < kTurnPieces; ++p)
        pieces[p] = p < 2 || p < present ? stored[p * 32] : Pack{};
      const float2 scales =
          shared_pointer<float2>(stage + record_at(kTokens, job.strips, first_strip + i))[lane / 4];
      pin(sums);
      begin_products();
#pragma unroll
      for (int p = 0; p < kTurnPieces; ++p)
        wgmma_fp8(sums, pieces[p].pairs, Operand(stage) + p * kChunkInputs, p > 0);
      commit_products();
      wait_for_products<0>();
      pin(sums);
      if (i == kWarpStrips - 1 && lane == 0) ring.empty[place.stage].arrive();
#pragma unroll
      for (int j = 0; j < 4 * kBlocks; ++j) {
        float& total = totals[i][j / 4][j % 4];
        total = __fmaf_rn(sums[j / 4][j % 4], j % 4 < 2 ? scales.x : scales.y, total);
      }
    }
  });
  const int first_token = blockIdx.x * kTokens, tokens = min(kTokens, job.x.rows - first_token);
#pragma unroll
  for (int j = 0; j < 2 * kBlocks; ++j) {
    const float scale =
        __ldcg(job.x.scales + first_token + min(j / 2 * 8 + lane % 4 * 2 + j % 2, tokens - 1));
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      float& total = totals[i / 2][j / 2][i % 2 * 2 + j % 2];
      total = __fmul_rn(total, scale);
    }
  }
#pragma unroll
  for (int i = 0; i < kWarpStrips; ++i) {
    const int column = (blockIdx.y * job.strips + first_strip + i) * kStripRows;
    if (column < job.weight.rows)
      finish_strip(output, job.weight.rows, column, first_token, tokens, totals[i]);
  }
}

#endif

// A warpgroup that copies, then one or two that multiply.
template <int kTokens, int kWarpStrips>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    fp8_projection_kernel(const __grid_constant__ Job job, const __grid_constant__ Output output) {
#if PELTON_HOPPER
  __shared__ uint64_t barriers[2][kMostStages];
  const Ring ring = {Barriers(barriers[0]), Barriers(barriers[1]), dynamic_shared_memory()};
  let_next_kernel_start();
  if (threadIdx.x < kMostStages) {
    ring.full[threadIdx.x].init(2);
    ring.empty[threadIdx.x].init(job.strips / kWarpStrips);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < kGroupThreads) {
    if constexpr (kWarpStrips > 1) shrink_registers<24>();
    if (warp == 0) produce_weights<kTokens>(job, ring);
    if (warp == 1 && elect_one()) produce_x<kTokens>(job, ring);
  } else {
    if constexpr (kWarpStrips > 1) grow_registers<240>();
    consume<kTokens, kWarpStrips>(job, ring, output);
  }
#endif
}

template <int kTokens, int kWarpStrips>
void launch_tiles(Job job, const Output& output, int shared_bytes, cudaStream_t stream) {
  job.stage_bytes =
      ceil_div(record_at(kTokens, job.strips, job.strips), kSwizzleSpan) * kSwizzleSpan;
  job.stages = std::clamp(shared_bytes / job.stage_bytes, 2, kMostStages);
  const dim3 blocks(ceil_div(job.x.rows, kTokens),
                    ceil_div(job.weight.rows / kStripRows, job.strips));
  const int threads = kGroupThreads + 32 * job.strips / kWarpStrips;
  launch<fp8_projection_kernel<kTokens, kWarpStrips>>(
      {blocks, threads, kSwizzleSpan + job.stages * job.stage_bytes}, stream, job, output);
}

}  // namespace

void round_rows(const Matrix& x, const RoundedRows& out, cudaStream_t stream) {
  launch<round_rows_kernel>({dim3(x.rows), kRoundingThreads}, stream, x, out);
}

void fp8_projection(const RoundedRows& x, const PackedMatrix& weight, const Output& output,
                    const Fp8Plan& plan, cudaStream_t stream) {
  const auto& [tokens, strips, shared_bytes] = plan;
  if (!device().hopper || weight.coding != Coding::kFp8 || weight.columns % kPanelWidth ||
      (weight.groups > 1 && weight.group % kTurnInputs) || (strips > 8 && tokens < 128) ||
      (output.kind == Output::kHeads && output.heads.query_norm.weight)) {
    throw std::runtime_error("fp8_projection: the plan does not fit the shapes");
  }
  const Job job = {x, weight, strips};
  if (tokens == 16) return launch_tiles<16, 1>(job, output, shared_bytes, stream);
  if (tokens == 32) return launch_tiles<32, 1>(job, output, shared_bytes, stream);
  if (tokens == 64) return launch_tiles<64, 1>(job, output, shared_bytes, stream);
  if (strips <= 8) return launch_tiles<128, 1>(job, output, shared_bytes, stream);
  launch_tiles<128, 2>(job, output, shared_bytes, stream);
}

}  // namespace pelton
