// The arithmetic of the norm, the activation and RoPE. Plain and fused kernels both call it, and
// it names every rounding, so that they agree to the bit.
#pragma once

#include "common/fp8.cuh"

namespace pelton {

__device__ inline float add_squares(float sum, float2 values) {
  return __fmaf_rn(values.y, values.y, __fmaf_rn(values.x, values.x, sum));
}

// A norm sums its squares by chunks of 256 columns, a warp to a chunk, then the chunks in order.
constexpr int kChunkColumns = 256;

__device__ inline float sum_chunk_squares(Pack values) {
  float sum = 0;
#pragma unroll
  for (uint32_t pair : values.pairs) sum = add_squares(sum, unpack(pair));
  return sum_lanes(sum);
}

__device__ inline float inverse_rms(float squares, int width, const Norm& norm) {
  return __fmul_rn(rsqrtf(__fadd_rn(__fdividef(squares, width), norm.eps)), norm.gain);
}

__device__ inline float2 normalize(float2 values, float scale, uint32_t weights) {
  const float2 weight = unpack(weights);
  return {__fmul_rn(__fmul_rn(values.x, scale), weight.x),
          __fmul_rn(__fmul_rn(values.y, scale), weight.y)};
}

__device__ inline Pack normalize(Pack values, float scale, Pack weights) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 normed = normalize(unpack(values.pairs[i]), scale, weights.pairs[i]);
    values.pairs[i] = pack(normed.x, normed.y);
  }
  return values;
}

__device__ inline float2 add_unrounded(uint32_t a, uint32_t b) {
  return {__fadd_rn(unpack(a).x, unpack(b).x), __fadd_rn(unpack(a).y, unpack(b).y)};
}

__device__ inline uint32_t add(uint32_t a, uint32_t b) {
  const float2 sum = add_unrounded(a, b);
  return pack(sum.x, sum.y);
}

// silu(gate) * up
__device__ inline float gated(uint32_t gate_up) {
  const auto [gate, up] = unpack(gate_up);
  const float denominator = __fadd_rn(1.0f, exp2_fast(__fmul_rn(gate, -kLog2E)));
  return __fmul_rn(__fdividef(gate, denominator), up);
}

// Unlike fminf, it lets a NaN through.
__device__ inline float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ inline float activated(float gate, float up, const Activation& activation) {
  const auto [slope, cubic, limit, up_shift] = activation;
  gate = at_most(gate, limit);
  up = -at_most(-at_most(up, limit), limit);
  const float x = __fmul_rn(gate, __fmaf_rn(__fmul_rn(cubic, gate), gate, slope));
  const float denominator = __fadd_rn(1.0f, exp2_fast(__fmul_rn(x, -kLog2E)));
  return __fmul_rn(__fdividef(gate, denominator), __fadd_rn(up, up_shift));
}

__device__ inline float activated(uint32_t gate_up, const Activation& activation) {
  return activated(unpack(gate_up).x, unpack(gate_up).y, activation);
}

__device__ inline uint32_t rotate(float2 values, float2 cos_sin) {
  return pack(__fmaf_rn(values.x, cos_sin.x, -__fmul_rn(values.y, cos_sin.y)),
              __fmaf_rn(values.y, cos_sin.x, __fmul_rn(values.x, cos_sin.y)));
}

// One column of a row's q, k, v projection.
struct HeadColumn {
  int head;  // counting q, k and v heads together
  int index;

  __device__ HeadColumn(const Heads& heads, int column)
      : head(uint64_t(unsigned(column)) * heads.per_head_size >> 32),
        index(column - head * heads.kv.head_size) {}

  // Another column of the same head.
  __device__ HeadColumn at(int other_index) const {
    HeadColumn other = *this;
    other.index = other_index;
    return other;
  }

  __device__ bool is_query(const Heads& heads) const { return head < heads.query_heads; }

  __device__ bool is_value(const Heads& heads) const {
    return head >= heads.query_heads + heads.kv.heads;
  }

  __device__ Norm norm(const Heads& heads) const {
    return is_query(heads) ? heads.query_norm : heads.key_norm;
  }

  __device__ const float2* cos_sin(const Heads& heads, int position) const {
    const float2* table = is_query(heads) ? heads.query_cos_sin : heads.key_cos_sin;
    return table + int64_t(position) * (heads.kv.head_size / 2);
  }

  // Of the pairs from this column on. Values are not rotated: their angle is zero.
  template <int kCount>
  __device__ void load_cos_sin(const Heads& heads, int position, float2 (&out)[kCount]) const {
    const float2* first = cos_sin(heads, position) + (index >> 1);
    if constexpr (kCount == 1) {
      out[0] = is_value(heads) ? float2{1.0f, 0.0f} : __ldg(first);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float4 two = is_value(heads) ? float4{1.0f, 0.0f, 1.0f, 0.0f}
                                           : __ldg(reinterpret_cast<const float4*>(first + i));
        out[i] = {two.x, two.y};
        out[i + 1] = {two.z, two.w};
      }
    }
  }

  template <int kCount>
  __device__ void write(const Heads& heads, int row, unsigned cache_row,
                        Pairs<kCount> values) const {
    const KvCache& kv = heads.kv;
    const int64_t query_start = int64_t(row) * heads.query_heads * kv.head_size;
    const int64_t kv_start =
        kv_offset(kv, cache_row / kPageTokens, 0) + cache_row % kPageTokens * kv.head_size;
    const int kv_head = head - heads.query_heads - is_value(heads) * kv.heads;
    const int lines = is_query(heads) ? head : (2 * kv_head + is_value(heads)) * kPageTokens;
    const int within = lines * kv.head_size + index;
    if (kv.is_fp8 && !is_query(heads)) {
      store(static_cast<fp8*>(kv.data) + kv_start + within, values);
    } else {
      store((is_query(heads) ? heads.q + query_start : static_cast<bf16*>(kv.data) + kv_start) +
                within,
            values);
    }
  }
};

}  // namespace pelton
