// A bias, and then an activation with no gate. Each kind of function is a type, and takes as few
// instructions as it can: the tensor cores idle while a GEMM's epilogue runs it 128 times a thread.
#pragma once

#include "common/common.cuh"

namespace pelton {

struct Identity {
  __device__ uint32_t operator()(uint32_t pair) const { return pair; }
};

struct SquaredRelu {
  __device__ static float of(float x) { return x < 0 ? 0 : __fmul_rn(x, x); }
  __device__ uint32_t operator()(uint32_t pair) const {
    return pack(of(unpack(pair).x), of(unpack(pair).y));
  }
};

// (slope * x + shift) * tanh(an odd polynomial of x) + slope * x
struct TanhForm {
  float slope, shift, linear, cubic, quintic;

  __device__ float of(float x) const {
    const float square = fminf(__fmul_rn(x, x), 50.0f);  // the polynomial must not turn back
    float t = __fmul_rn(x, __fmaf_rn(__fmaf_rn(quintic, square, cubic), square, linear));
    asm("tanh.approx.f32 %0, %0;" : "+f"(t));
    return __fmaf_rn(__fmaf_rn(x, slope, shift), t, __fmul_rn(x, slope));
  }
  __device__ uint32_t operator()(uint32_t pair) const {
    return pack(of(unpack(pair).x), of(unpack(pair).y));
  }
};

template <class Use>
void with_function(Pointwise function, Use use) {
  switch (function) {
    case Pointwise::kIdentity:
      return use(Identity{});
    case Pointwise::kSquaredRelu:
      return use(SquaredRelu{});
    case Pointwise::kGelu:  // fitted to the form with erf, to within 2.6e-5
      return use(TanhForm{0.5f, 0, 0.797507884f, 0.0370056463f, -0.000351516846f});
    case Pointwise::kGeluTanh:
      return use(TanhForm{0.5f, 0, 0.797884561f, 0.0356774081f, 0});
    case Pointwise::kTanh:
      return use(TanhForm{0, 1, 1, 0, 0});
  }
}

// The sum is rounded first, to the bits of `add` in row_math.cuh.
template <int kCount, class Function>
__device__ Pairs<kCount> pointwise(Pairs<kCount> values, Pairs<kCount> bias, Function function) {
  constexpr uint32_t kOnes = 0x3f803f80;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint32_t& pair = values.pairs[i];
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOnes), "r"(bias.pairs[i]));
    pair = function(pair);
  }
  return values;
}

}  // namespace pelton
