// The norms that no GEMM fuses: those with float32 weights, after a part, or over wide heads.
// post_norm_add_norm: residual = (residual + closing norm of pending) * scale; out = its norm.
// norm_heads:     as rope_and_cache, with a norm on values too. The row may hold only queries.
// Shapes: contiguous bf16 rows of up to 8,192 values, and heads of up to 512; multiples of 8.
// Sum:    a row's squares by chunks of 256 columns, then the chunks in order; a head's by lane,
//         then a fixed tree. A row's bits never depend on its batch.
// Bound:  memory bandwidth; launch latency at few rows.
#include "common/row_values.cuh"

namespace pelton {
namespace {

constexpr int kMaxChunks = 32;
constexpr int kHeadChunks = 2;
constexpr int kBlockHeads = 4;

// By the whole block, which may use `chunk_sums` only once.
__device__ float sum_row_squares(Values values, float* chunk_sums) {
  const float own = sum_lanes(values.squares());
  if (threadIdx.x % 32 == 0) chunk_sums[threadIdx.x / 32] = own;
  __syncthreads();
  float squares = 0;
  for (int i = 0; i < blockDim.x / 32; ++i) squares = __fadd_rn(squares, chunk_sums[i]);
  return squares;
}

// One block per row, and a thread per 8 columns.
__global__ void __launch_bounds__(kMaxChunks * 32)
    post_norm_add_norm_kernel(bf16* residual, const bf16* pending, const PostNorm post_norm,
                              const AnyNorm norm, bf16* out, int width) {
  __shared__ float chunk_sums[2][kMaxChunks];
  let_next_kernel_start();
  const bool live = threadIdx.x * 8 < width;
  const int column = live ? threadIdx.x * 8 : 0;
  const int64_t offset = int64_t(blockIdx.x) * width + column;
  const Values closing_weights = load_weights(post_norm.norm, column);
  const Values weights = load_weights(norm, column);
  const float of_sum = post_norm.scale ? *post_norm.scale : 1.0f;
  wait_for_inputs();
  Values values = live ? load_values(residual + offset) : Values{};
  if (pending) {
    Values added = live ? load_values(pending + offset) : Values{};
    if (post_norm.norm.weight) {
      const float squares = sum_row_squares(added, chunk_sums[0]);
      added = added * inverse_rms(squares, width, post_norm.norm) * closing_weights;
    }
    const Pack sum = ((values + added) * of_sum).rounded();
    if (live) store(residual + offset, sum);
    values = Values::of(sum);
  }
  if (!norm.weight) return;
  const float scale = inverse_rms(sum_row_squares(values, chunk_sums[1]), width, norm);
  if (live) store(out + offset, (values * scale * weights).rounded());
}

// One warp per head of a row.
__global__ void __launch_bounds__(kBlockHeads * 32)
    norm_heads_kernel(const bf16* qkv, const Heads heads, const HeadNorms norms, int width) {
  let_next_kernel_start();
  const int row = blockIdx.x, size = heads.kv.head_size;
  const int wanted = (blockIdx.y * kBlockHeads + threadIdx.x / 32) * size;
  const int first = min(wanted, width - size);
  const HeadColumn head(heads, first);
  const AnyNorm norm = head.is_query(heads)   ? norms.query
                       : head.is_value(heads) ? norms.value
                                              : norms.key;
  const int position = heads.positions[row], cache_row = heads.cache_rows[row];
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll
    for (int chunk = 0; chunk < kHeadChunks; ++chunk) {
      const int index = chunk * kChunkColumns + threadIdx.x % 32 * 8;
      if (index < size) visit(chunk, first + index);
    }
  };
  Values values[kHeadChunks] = {}, weights[kHeadChunks] = {};
  float2 cos_sin[kHeadChunks][4] = {};
  for_each_chunk([&](int chunk, int column) {
    if (heads.bias) values[chunk] = load_values(heads.bias + column);
    weights[chunk] = load_weights(norm, column - first);
    HeadColumn(heads, column).load_cos_sin(heads, position, cos_sin[chunk]);
  });
  wait_for_inputs();
  float squares = 0;
  for_each_chunk([&](int chunk, int column) {
    values[chunk] = values[chunk] + load_values(qkv + int64_t(row) * width + column);
    squares = values[chunk].squares(squares);
  });
  const float scale = inverse_rms(sum_lanes(squares), size, norm);
  for_each_chunk([&](int chunk, int column) {
    const Values normed = norm.weight ? values[chunk] * scale * weights[chunk] : values[chunk];
    Pack bits;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits.pairs[i] = rotate(normed.pair(i), cos_sin[chunk][i]);
    if (wanted < width) HeadColumn(heads, column).write(heads, row, cache_row, bits);
  });
}

}  // namespace

void post_norm_add_norm(bf16* residual, const bf16* pending, const PostNorm& post_norm,
                        AnyNorm norm, bf16* out, int rows, int width, cudaStream_t stream) {
  const int chunks = ceil_div(width, kChunkColumns);
  if (chunks > kMaxChunks) {
    throw std::runtime_error("post_norm_add_norm: a row has at most 8,192 values");
  }
  launch<post_norm_add_norm_kernel>({dim3(rows), chunks * 32}, stream, residual, pending, post_norm,
                                    norm, out, width);
}

void norm_heads(const bf16* qkv, const Heads& heads, const HeadNorms& norms, int rows, int width,
                cudaStream_t stream) {
  const dim3 blocks(rows, ceil_div(width / heads.kv.head_size, kBlockHeads));
  launch<norm_heads_kernel>({blocks, kBlockHeads * 32}, stream, qkv, heads, norms, width);
}

}  // namespace pelton
