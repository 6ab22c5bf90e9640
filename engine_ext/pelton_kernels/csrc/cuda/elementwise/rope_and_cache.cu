// rope_and_cache: adds the bias to each head of a q, k, v projection, norms it and applies RoPE.
//         Queries go to `q`, and keys and values to the KV cache. The bias and norms are optional.
// Shapes: contiguous bf16 rows, which may hold only queries. A head has 64, 96, 128, 256 or
//         512 values.
// Layout: 8, 16 or 32 neighbouring lanes take a head. Each takes one or two runs of 8 columns.
// Sum:    a head's squares by lane, then a fixed tree, which NormedHeadsEpilogue follows too.
// Bound:  memory bandwidth; launch latency at few rows.
#include "common/row_values.cuh"

namespace pelton {
namespace {

constexpr int kThreads = 128;

__host__ __device__ constexpr int head_lanes(int size) {
  return size <= 64 ? 8 : size <= 128 ? 16 : 32;
}

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    rope_and_cache_kernel(const Matrix qkv, const Heads heads) {
  constexpr int kLanes = head_lanes(kSize), kPacks = ceil_div(kSize, kChunkColumns);
  let_next_kernel_start();
  const int row = blockIdx.x;
  const int wanted = (blockIdx.y * kThreads + threadIdx.x) / kLanes * kSize;
  const int first = min(wanted, qkv.columns - kSize);  // idle lanes still take part in the shuffles
  const HeadColumn head(heads, first);
  const int position = heads.positions[row], cache_row = heads.cache_rows[row];
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int index = (i * kLanes + threadIdx.x % kLanes) * 8;
      if (index < kSize) visit(i, head.at(index));
    }
  };
  const auto own_norm = [&] { return head.is_value(heads) ? heads.value_norm : head.norm(heads); };
  // Narrow heads load the norm's weights late, which leaves registers for more warps.
  constexpr bool kLoadsEarly = kLanes == 32;
  Values values[kPacks] = {}, weights[kPacks] = {};
  float2 cos_sin[kPacks][4] = {};
  for_each_pack([&](int i, HeadColumn place) {
    if (heads.bias) values[i] = load_values(heads.bias + first + place.index);
    place.load_cos_sin(heads, position, cos_sin[i]);
    if (kLoadsEarly) weights[i] = load_weights(own_norm(), place.index);
  });
  wait_for_inputs();
  float squares = 0;
  for_each_pack([&](int i, HeadColumn place) {
    values[i] =
        values[i] + load_values(qkv.data + int64_t(row) * qkv.columns + first + place.index);
    squares = values[i].squares(squares);
  });
  const Norm norm = own_norm();
  if (__any_sync(kAllLanes, norm.exists())) squares = sum_lanes(squares, kLanes);
  for_each_pack([&](int i, HeadColumn place) {
    if (norm.exists()) {
      if (!kLoadsEarly) weights[i] = load_weights(norm, place.index);
      values[i] = values[i] * inverse_rms(squares, heads.kv.head_size, norm) * weights[i];
    }
    Pack bits;
#pragma unroll
    for (int j = 0; j < 4; ++j) bits.pairs[j] = rotate(values[i].pair(j), cos_sin[i][j]);
    if (wanted < qkv.columns) place.write(heads, row, cache_row, bits);
  });
}

template <int kSize>
void launch_heads(Matrix qkv, const Heads& heads) {
  const dim3 blocks(qkv.rows, ceil_div(qkv.columns / kSize * head_lanes(kSize), kThreads));
  launch<rope_and_cache_kernel<kSize>>({blocks, kThreads}, qkv, heads);
}

}  // namespace

void rope_and_cache(Matrix qkv, const Heads& heads) {
  const int size = heads.kv.head_size, kv_heads = heads.key_cos_sin ? 2 * heads.kv.heads : 0;
  require(qkv.columns == (heads.query_heads + kv_heads) * size,
          "rope_and_cache: the rows do not fit the heads");
  if (size == 64) return launch_heads<64>(qkv, heads);
  if (size == 96) return launch_heads<96>(qkv, heads);
  if (size == 128) return launch_heads<128>(qkv, heads);
  if (size == 256) return launch_heads<256>(qkv, heads);
  launch_heads<512>(qkv, heads);
}

}  // namespace pelton
