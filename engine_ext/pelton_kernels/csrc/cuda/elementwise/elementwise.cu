// The ops between GEMMs, for steps too large to fuse them in.
// Layout: contiguous bf16 rows, 16-byte aligned, widths a multiple of 8.
// Sum:    see row_math.cuh. A row's bits never depend on its batch.
// Bound:  memory bandwidth; launch latency at few rows.
#include "common/row_math.cuh"
#include "gemm/quant/quant_layout.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxNormThreads = 512;

// One block per row: enters its page in the block table and copies its token's embedding.
__global__ void begin_step_kernel(StepStart step) {
  const int row = blockIdx.x, slot = step.slots[row];
  int token = step.tokens[row];
  if (threadIdx.x == 0) {
    const int64_t entry = int64_t(slot) * step.tables.width + step.positions[row] / kPageTokens;
    step.tables.pages[entry] = step.cache_rows[row] / kPageTokens;
    __threadfence();  // attention reads the tables before it waits for its inputs
  }
  __syncthreads();
  let_next_kernel_start();
  if (token < 0) token = max(step.last_tokens[slot], 0);
  const auto* table = static_cast<const bf16*>(step.embedding.data);
  const int width = table ? step.embedding.columns : step.fp8_embedding.columns;
  for (int column = threadIdx.x * 8; column < width; column += kThreads * 8) {
    Pack values = table ? load_pack(table + int64_t(token) * width + column)
                        : packed::load_fp8_weights(step.fp8_embedding, token, column);
#pragma unroll
    for (uint32_t& pair : values.pairs) {
      pair = pack(__fmul_rn(unpack(pair).x, step.scale), __fmul_rn(unpack(pair).y, step.scale));
    }
    store(step.out + int64_t(row) * width + column, values);
  }
}

// One block per row: residual += pending, then out = rms_norm(residual) * weight.
template <int kPacks>
__global__ void __launch_bounds__(kMaxNormThreads)
    add_rms_norm_kernel(bf16* residual, const bf16* pending, Norm norm, bf16* out, int width) {
  __shared__ float chunk_sums[kPacks * kMaxNormThreads / 32];
  let_next_kernel_start();
  const int64_t row = int64_t(blockIdx.x) * width;
  const auto column = [](int i) -> int { return (i * blockDim.x + threadIdx.x) * 8; };
  Pack values[kPacks] = {}, weights[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) weights[i] = load_pack(norm.weight + min(column(i), width - 8));
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (column(i) < width) values[i] = load_pack(residual + row + column(i));
    if (column(i) < width && pending) {
      const Pack added = load_pack(pending + row + column(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i].pairs[j] = add(values[i].pairs[j], added.pairs[j]);
      store(residual + row + column(i), values[i]);
    }
    chunk_sums[column(i) / kChunkColumns] = sum_chunk_squares(values[i]);
  }
  __syncthreads();
  float squares = 0;
  for (int i = 0; i < kPacks * blockDim.x / 32; ++i) squares = __fadd_rn(squares, chunk_sums[i]);
  const float scale = inverse_rms(squares, width, norm);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (column(i) < width) store(out + row + column(i), normalize(values[i], scale, weights[i]));
  }
}

// Unlike torch's own kernel, it lets the next GEMM start loading its weights.
__global__ void add_bias_kernel(bf16* product, const bf16* bias, int width) {
  let_next_kernel_start();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  Pack values = load_pack(bias + min(column, width - 8));
  wait_for_inputs();
  if (column >= width) return;
  bf16* const target = product + int64_t(blockIdx.x) * width + column;
  const Pack own = load_pack(target);
#pragma unroll
  for (int i = 0; i < 4; ++i) values.pairs[i] = add(own.pairs[i], values.pairs[i]);
  store(target, values);
}

// One thread per 8 outputs.
__global__ void silu_mul_kernel(const bf16* gate_up, bf16* out, int64_t outputs) {
  let_next_kernel_start();
  wait_for_inputs();
  const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * 8;
  if (first >= outputs) return;
  const Pack halves[] = {load_pack(gate_up + 2 * first), load_pack(gate_up + 2 * first + 8)};
  Pack result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t* pairs = halves[i / 2].pairs + i % 2 * 2;
    result.pairs[i] = pack(gated(pairs[0]), gated(pairs[1]));
  }
  store(out + first, result);
}

// One thread per 8 columns, so a head with a norm lies in 8 or 16 neighbouring lanes.
__global__ void rope_and_cache_kernel(const bf16* qkv, Heads heads, int width) {
  let_next_kernel_start();
  const int row = blockIdx.x, wanted = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int column = min(wanted, width - 8);  // idle lanes still take part in the shuffles
  const HeadColumn place(heads, column);
  const int position = heads.positions[row], cache_row = heads.cache_rows[row];
  const Pack bias = heads.bias ? load_pack(heads.bias + column) : Pack{};
  float2 cos_sin[4], values[4];
  place.load_cos_sin(heads, position, cos_sin);
  wait_for_inputs();
  Pack bits = load_pack(qkv + int64_t(row) * width + column);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = add_unrounded(bits.pairs[i], bias.pairs[i]);
    squares = add_squares(squares, values[i]);
  }
  if (heads.query_norm.weight) {
    squares = sum_lanes(squares, heads.kv.head_size / 8);
    if (!place.is_value(heads)) {
      const Norm norm = place.norm(heads);
      const float scale = inverse_rms(squares, heads.kv.head_size, norm);
      const Pack weights = load_pack(norm.weight + place.index);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = normalize(values[i], scale, weights.pairs[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) bits.pairs[i] = rotate(values[i], cos_sin[i]);
  if (wanted < width) place.write(heads, row, cache_row, bits);
}

}  // namespace

void begin_step(const StepStart& step, int rows, cudaStream_t stream) {
  // It waits for all earlier work, so later kernels may read earlier steps' results at any time.
  launch<begin_step_kernel>({dim3(rows), kThreads, 0, 1, /*starts_early=*/false}, stream, step);
}

void add_rms_norm(bf16* residual, const bf16* pending, Norm norm, bf16* out, int rows, int width,
                  cudaStream_t stream) {
  const int threads = ceil_div(width, kChunkColumns) * 32;
  if (threads <= kMaxNormThreads) {
    launch<add_rms_norm_kernel<1>>({dim3(rows), threads}, stream, residual, pending, norm, out,
                                   width);
  } else if (threads <= 4 * kMaxNormThreads) {
    launch<add_rms_norm_kernel<4>>({dim3(rows), kMaxNormThreads}, stream, residual, pending, norm,
                                   out, width);
  } else {
    throw std::runtime_error("add_rms_norm: a row has at most 16,384 values");
  }
}

void add_bias(bf16* product, const bf16* bias, int rows, int width, cudaStream_t stream) {
  launch<add_bias_kernel>({dim3(rows, ceil_div(width / 8, kThreads)), kThreads}, stream, product,
                          bias, width);
}

void silu_mul(const bf16* gate_up, bf16* out, int64_t outputs, cudaStream_t stream) {
  const dim3 blocks((outputs / 8 + kThreads - 1) / kThreads);
  launch<silu_mul_kernel>({blocks, kThreads}, stream, gate_up, out, outputs);
}

void rope_and_cache(const bf16* qkv, const Heads& heads, int rows, cudaStream_t stream) {
  constexpr int kRopeThreads = 128;
  const int width = (heads.query_heads + 2 * heads.kv.heads) * heads.kv.head_size;
  launch<rope_and_cache_kernel>({dim3(rows, ceil_div(width / 8, kRopeThreads)), kRopeThreads},
                                stream, qkv, heads, width);
}

}  // namespace pelton
