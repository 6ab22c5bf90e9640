// Conversions between FP8 (e4m3) and bf16. Every FP8 value is exact in bf16.
#pragma once

#include "common/pipeline.cuh"

namespace pelton {

// The low two of four values, or the high two. Moved into a bf16's place, their bits read as
// 2^-120 of their worth, subnormal ones too. One multiplication undoes that.
__device__ inline uint32_t dequantize_fp8_pair(uint32_t bytes, bool high) {
  constexpr uint32_t kTwoToThe120 = 0x7b807b80;  // twice, in bf16
  uint32_t extended, pair;                       // two bytes, each sign-extended to 16 bits
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "r"(high ? 0xb3a2 : 0x9180));
  asm("fma.rn.bf16x2 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(extended << 4 & 0x87f087f0), "r"(kTwoToThe120), "r"(0x80008000));
  return pair;
}

__device__ inline Pack dequantize_fp8(uint2 bytes) {
  Pack out;
#pragma unroll
  for (int i = 0; i < 4; ++i) out.pairs[i] = dequantize_fp8_pair(i < 2 ? bytes.x : bytes.y, i % 2);
  return out;
}

// Sixteen values. `target` is their address before swizzling.
__device__ inline void dequantize_fp8_into_panel(uint32_t target, uint4 bytes) {
  *shared_pointer<Pack>(swizzle(target)) = dequantize_fp8({bytes.x, bytes.y});
  *shared_pointer<Pack>(swizzle(target) ^ 16) = dequantize_fp8({bytes.z, bytes.w});
}

// Two values, with no scale.
__device__ inline float2 to_floats(uint16_t bytes) {
#if PELTON_HOPPER
  float2 values;
  asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2;"
      " mov.b32 {low, high}, both; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "h"(bytes));
  return values;
#else
  return unpack(dequantize_fp8_pair(bytes, false));
#endif
}

// Rounds to nearest, and saturates at 448. Only Hopper stores FP8.
__device__ inline uint16_t to_fp8(float2 pair) {
  uint16_t bytes = 0;
#if PELTON_HOPPER
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(pair.y), "f"(pair.x));
#endif
  return bytes;
}

template <int kCount>
__device__ inline void store(fp8* target, Pairs<kCount> values) {
#if PELTON_HOPPER
  struct alignas(2 * kCount) Bytes {
    uint16_t pairs[kCount];
  } out;
#pragma unroll
  for (int i = 0; i < kCount; ++i) out.pairs[i] = to_fp8(unpack(values.pairs[i]));
  *reinterpret_cast<Bytes*>(target) = out;
#endif
}

}  // namespace pelton
