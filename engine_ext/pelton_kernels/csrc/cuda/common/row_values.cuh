// Eight neighbouring values of a row in float32, for the kernels that no GEMM fuses.
#pragma once

#include "common/row_math.cuh"

namespace pelton {

struct Values {
  float at[8];

  __device__ static Values of(Pack bits) {
    Values out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out.at[2 * i] = unpack(bits.pairs[i]).x;
      out.at[2 * i + 1] = unpack(bits.pairs[i]).y;
    }
    return out;
  }

  __device__ float2 pair(int i) const { return {at[2 * i], at[2 * i + 1]}; }

  __device__ Pack rounded() const {
    Pack out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.pairs[i] = pack(at[2 * i], at[2 * i + 1]);
    return out;
  }

  __device__ float squares(float sum = 0) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = add_squares(sum, pair(i));
    return sum;
  }

  __device__ Values operator+(Values other) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) other.at[i] = __fadd_rn(at[i], other.at[i]);
    return other;
  }

  __device__ Values operator*(Values other) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) other.at[i] = __fmul_rn(at[i], other.at[i]);
    return other;
  }

  __device__ Values operator*(float factor) const {
    Values out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out.at[i] = __fmul_rn(at[i], factor);
    return out;
  }
};

__device__ inline Values load_values(const bf16* source) { return Values::of(load_pack(source)); }

// Zeros if there is no norm.
__device__ inline Values load_weights(const Norm& norm, int column) {
  if (norm.weight) return load_values(norm.weight + column);
  if (!norm.float_weight) return {};
  const float4* source = reinterpret_cast<const float4*>(norm.float_weight + column);
  const float4 low = __ldg(source), high = __ldg(source + 1);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

}  // namespace pelton
