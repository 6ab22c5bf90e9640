// An encoder's passes between its GEMMs.
// add_layer_norm: out = layer_norm(residual + pending). A sum that is kept is first rounded into
//                 the residual. A warp holds a row of up to 1,280 values, and a block one of 8,192.
// rotate_heads:   head norms and RoPE on [rows, 3, heads, size], in place. A thread takes 8 values.
// mean_rows:      float32 means of ranges of rows. A block takes 256 columns of one range.
// Shapes: contiguous bf16 rows; rows and heads are a multiple of 8 wide, and heads at most 128.
// Sum:    a norm's by lane, then a fixed tree; the variance about the mean. For a mean, warp w adds
//         every eighth row from the range's w-th on, and then the warps' sums are added in order.
// Bound:  memory bandwidth.
#include "common/row_values.cuh"

namespace pelton {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kNormedHeadLanes = 16;

// Over the threads of a row: a warp, or the whole block, which may use `warp_sums` only once.
template <int kRowThreads>
__device__ float sum_row(float value, float* warp_sums) {
  if (kRowThreads == 32) return sum_lanes(value);
  warp_sums[threadIdx.x / 32] = sum_lanes(value);
  __syncthreads();
  return sum_lanes(warp_sums[threadIdx.x % kWarps], kWarps);
}

template <int kRowThreads, int kPacks>
__global__ void __launch_bounds__(kThreads)
    add_layer_norm_kernel(const Matrix residual, const bf16* pending, const LayerNorm norm,
                          bool keeps_sum, bf16* out) {
  __shared__ float warp_sums[2][kWarps];
  constexpr int kStride = 8 * kRowThreads;
  let_next_kernel_start();
  wait_for_inputs();
  const int token = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int width = residual.columns;
  if (token >= residual.rows) return;
  const int first = threadIdx.x % kRowThreads * 8;
  const int64_t row = int64_t(token) * width + first;
  const auto is_inside = [&](int pack) { return first + pack * kStride < width; };
  Pack own[kPacks] = {}, added[kPacks] = {};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (is_inside(i)) own[i] = load_pack(residual.data + row + i * kStride);
    if (is_inside(i) && pending) added[i] = load_pack(pending + row + i * kStride);
  }
  Values values[kPacks];
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    values[i] = Values::of(own[i]) + Values::of(added[i]);
    if (is_inside(i) && pending && keeps_sum) {
      const Pack rounded = values[i].rounded();
      store(residual.data + row + i * kStride, rounded);
      values[i] = Values::of(rounded);
    }
#pragma unroll
    for (float value : values[i].at) sum = __fadd_rn(sum, value);
  }
  const float mean = __fdividef(sum_row<kRowThreads>(sum, warp_sums[0]), width);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
#pragma unroll
    for (float& value : values[i].at) value = __fsub_rn(value, mean);
    if (is_inside(i)) squares = values[i].squares(squares);
  }
  squares = sum_row<kRowThreads>(squares, warp_sums[1]);
  const float scale = rsqrtf(__fadd_rn(__fdividef(squares, width), norm.eps));
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!is_inside(i)) break;
    const int column = first + i * kStride;
    const Values weights = Values::of(load_constant(norm.weight + column));
    const Values bias = Values::of(load_constant(norm.bias + column));
    store(out + row + i * kStride, (values[i] * scale * weights + bias).rounded());
  }
}

struct Rotation {
  Matrix qkv;
  int heads, size;
  int lanes;  // of a head. With norms they are a power of two, and some of them idle
  const float2* cos_sin;
  Norm query_norm, key_norm, value_norm;
};

__global__ void rotate_heads_kernel(const Rotation op) {
  let_next_kernel_start();
  wait_for_inputs();
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int head = thread / op.lanes, column = thread % op.lanes * 8;
  const bool has_norms = op.query_norm.exists();
  const bool is_live = column < op.size && head < (has_norms ? 3 : 2) * op.heads;
  bf16* const own = op.qkv.data + int64_t(blockIdx.x) * op.qkv.columns + head * op.size + column;
  Values values = is_live ? load_values(own) : Values{};
  if (has_norms) {
    const Norm norm = head < op.heads       ? op.query_norm
                      : head < 2 * op.heads ? op.key_norm
                                            : op.value_norm;
    const float scale = inverse_rms(sum_lanes(values.squares(), kNormedHeadLanes), op.size, norm);
    if (is_live) values = values * scale * load_weights(norm, column);
  }
  if (!is_live) return;
  Pack result = values.rounded();
  if (head < 2 * op.heads) {
    const float2* cos_sin = op.cos_sin + (int64_t(blockIdx.x) * op.size + column) / 2;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float4 two = *reinterpret_cast<const float4*>(cos_sin + i);
      result.pairs[i] = rotate(values.pair(i), {two.x, two.y});
      result.pairs[i + 1] = rotate(values.pair(i + 1), {two.z, two.w});
    }
  }
  store(own, result);
}

__global__ void mean_rows_kernel(const Matrix x, const int* first_rows, const int* last_rows,
                                 float* out) {
  __shared__ float sums[kWarps][kChunkColumns];
  let_next_kernel_start();
  wait_for_inputs();
  const int first = first_rows[blockIdx.x], count = last_rows[blockIdx.x] + 1 - first;
  const int warp = threadIdx.x / 32, within = threadIdx.x % 32 * 8;
  const int first_column = blockIdx.y * kChunkColumns;
  Values own = {};
  if (first_column + within < x.columns) {
#pragma unroll 4
    for (int row = first + warp; row < first + count; row += kWarps) {
      own = own + load_values(x.data + int64_t(row) * x.columns + first_column + within);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[warp][within + i] = own.at[i];
  __syncthreads();
  static_assert(kThreads == kChunkColumns);
  float total = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) total = __fadd_rn(total, sums[i][threadIdx.x]);
  const int column = first_column + threadIdx.x;
  if (column < x.columns) out[int64_t(blockIdx.x) * x.columns + column] = __fdiv_rn(total, count);
}

}  // namespace

void add_layer_norm(Matrix residual, OrNull<const bf16> pending, LayerNorm norm, bool keeps_sum,
                    bf16* out) {
  const int packs = ceil_div(residual.columns, kChunkColumns);
  require(residual.columns % 8 == 0 && packs <= 32, "add_layer_norm: no kernel takes this width");
  const auto start = [&](const auto&... arguments) {
    const Grid grid = {dim3(ceil_div(residual.rows, kWarps)), kThreads};
    if (packs <= 3) return launch<add_layer_norm_kernel<32, 3>>(grid, arguments...);
    if (packs <= 5) return launch<add_layer_norm_kernel<32, 5>>(grid, arguments...);
    launch<add_layer_norm_kernel<kThreads, 4>>({dim3(residual.rows), kThreads}, arguments...);
  };
  start(residual, pending.data, norm, keeps_sum, out);
}

void rotate_heads(Matrix qkv, int heads, const float2* cos_sin, Norm query_norm, Norm key_norm,
                  Norm value_norm) {
  const int size = qkv.columns / heads / 3;
  require(size % 8 == 0 && size <= 8 * kNormedHeadLanes, "rotate_heads: no kernel takes this size");
  const int lanes = query_norm.exists() ? kNormedHeadLanes : size / 8;
  const int threads = (query_norm.exists() ? 3 : 2) * heads * lanes;
  const int blocks = ceil_div(threads, 2 * kThreads);
  launch<rotate_heads_kernel>(
      {dim3(qkv.rows, blocks), ceil_div(threads, 32 * blocks) * 32},
      Rotation{qkv, heads, size, lanes, cos_sin, query_norm, key_norm, value_norm});
}

void mean_rows(Matrix x, const int* first_rows, const int* last_rows, int count, float* out) {
  require(x.columns % 8 == 0, "mean_rows: no kernel takes this width");
  const dim3 blocks(count, ceil_div(x.columns, kChunkColumns));
  launch<mean_rows_kernel>({blocks, kThreads}, x, first_rows, last_rows, out);
}

}  // namespace pelton
