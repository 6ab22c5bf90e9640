// add_rms_norm: residual = (residual + post_norm(pending)) * scale; then out = norm(residual).
//         Every part is optional. Without `pending`, the residual is only read.
// Shapes: contiguous bf16 rows, a multiple of 8 wide. A row has up to 16,384 values, or 8,192 with
//         a post-norm or float32 weights.
// Layout: one block per row. A thread holds kPacks runs of 8 columns.
// Sum:    the squares by chunks of 256 columns, then the chunks in order, as in row_math.cuh.
// Bound:  memory bandwidth; launch latency at few rows.
#include <algorithm>

#include "common/row_values.cuh"

namespace pelton {
namespace {

// Past it, a block that would have a multiprocessor to itself takes half as many threads.
constexpr int kFewRows = 256;

// The plain kernel is compiled for the usual case: no post-norm, and a norm with bf16 weights.
__host__ __device__ constexpr int most_threads(bool is_plain) { return is_plain ? 512 : 1024; }

// On a multiprocessor, which bounds a thread's registers.
constexpr int resident_blocks(int packs, bool is_plain) {
  return !is_plain ? 1 : packs == 1 ? 4 : 2;
}

__device__ int column(int pack) { return (pack * blockDim.x + threadIdx.x) * 8; }

// By the whole block, which may use `chunk_sums` only once.
template <int kPacks>
__device__ float sum_row_squares(const Pack (&row)[kPacks], float* chunk_sums) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    chunk_sums[column(i) / kChunkColumns] = sum_chunk_squares(row[i]);
  __syncthreads();
  float squares = 0;
  for (int i = 0; i < kPacks * blockDim.x / 32; ++i) squares = __fadd_rn(squares, chunk_sums[i]);
  return squares;
}

template <int kPacks, bool kIsPlain>
__global__ void __launch_bounds__(most_threads(kIsPlain), resident_blocks(kPacks, kIsPlain))
    add_rms_norm_kernel(const Matrix residual, const bf16* pending, const Norm post_norm,
                        const float* of_sum, const Norm norm, bf16* out) {
  __shared__ float chunk_sums[2][kPacks * most_threads(kIsPlain) / 32];
  let_next_kernel_start();
  const int width = residual.columns;
  const int64_t row = int64_t(blockIdx.x) * width;
  const bool has_post_norm = !kIsPlain && post_norm.exists();
  const float sum_scale = !kIsPlain && of_sum ? *of_sum : 1.0f;
  Values weights[kPacks], post_weights[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int within = min(column(i), width - 8);
    weights[i] = kIsPlain ? load_values(norm.weight + within) : load_weights(norm, within);
    if (has_post_norm) post_weights[i] = load_weights(post_norm, within);
  }
  wait_for_inputs();
  Pack values[kPacks] = {}, added[kPacks] = {};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (column(i) < width) values[i] = load_pack(residual.data + row + column(i));
    if (column(i) < width && pending) added[i] = load_pack(pending + row + column(i));
  }
  if (pending) {
    const float scale =
        has_post_norm ? inverse_rms(sum_row_squares(added, chunk_sums[0]), width, post_norm) : 1;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (column(i) >= width) break;
      Values sum = Values::of(added[i]);
      if (has_post_norm) sum = sum * scale * post_weights[i];
      sum = Values::of(values[i]) + sum;
      if (!kIsPlain) sum = sum * sum_scale;
      values[i] = sum.rounded();
      store(residual.data + row + column(i), values[i]);
    }
  }
  if (!kIsPlain && !norm.exists()) return;
  const float scale = inverse_rms(sum_row_squares(values, chunk_sums[1]), width, norm);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (column(i) >= width) break;
    store(out + row + column(i), (Values::of(values[i]) * scale * weights[i]).rounded());
  }
}

}  // namespace

void add_rms_norm(Matrix residual, OrNull<const bf16> pending, Norm post_norm,
                  OrNull<const float> scale, Norm norm, bf16* out) {
  const bool is_plain = norm.weight && !post_norm.exists() && !scale.data;
  const int threads = ceil_div(residual.columns, kChunkColumns) * 32, most = most_threads(is_plain);
  require(threads <= (is_plain ? 4 * most : most), "add_rms_norm: the rows are too wide");
  const auto start = [&](const auto&... arguments) {
    const Grid grid = {dim3(residual.rows), std::min(threads, most)};
    if (!is_plain && threads > most / 2 && residual.rows > kFewRows) {
      const Grid halved = {grid.blocks, ceil_div(threads, 64) * 32};
      return launch<add_rms_norm_kernel<2, false>>(halved, arguments...);
    }
    if (!is_plain) return launch<add_rms_norm_kernel<1, false>>(grid, arguments...);
    if (threads <= most) return launch<add_rms_norm_kernel<1, true>>(grid, arguments...);
    launch<add_rms_norm_kernel<4, true>>(grid, arguments...);
  };
  start(residual, pending.data, post_norm, scale.data, norm, out);
}

}  // namespace pelton
