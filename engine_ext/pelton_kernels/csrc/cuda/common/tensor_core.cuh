// Tensor-core instructions, on bf16 with float32 sums.
//
// A warp holds a 16 x 8 block of sums as four floats per lane: columns 2 * (lane % 4) and the next,
// of row lane / 4 and then of the row 8 below. mma.sync and wgmma agree on this layout, and on the
// bits of the result when they take the same inputs 16 at a time in the same order.
#pragma once

#include "common/pipeline.cuh"

namespace pelton {

using Fragment = uint32_t[4];

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
__device__ inline void load_matrices(Fragment& out, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

__device__ inline void load_transposed_matrices(Fragment& out, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8]
__device__ inline void mma(float (&sums)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Among four lanes that are kApart, swaps lane i's pair j with lane j's pair i. That turns 16 bytes
// of a row into what the tensor cores want, and back.
template <int kApart = 1>
__device__ inline Pack transposed(Pack values) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit * kApart;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      uint32_t &low = values.pairs[i], &high = values.pairs[i + bit];
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit * kApart);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
  return values;
}

// The rest orders wgmma, which runs asynchronously for four warps at once. Without it, they do
// nothing.

__device__ inline void begin_mmas() {
#if PELTON_HOPPER
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

__device__ inline void commit_mmas() {
#if PELTON_HOPPER
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

template <int kStillPending>
__device__ inline void wait_for_mmas() {
#if PELTON_HOPPER
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
#endif
}

// Keeps the compiler from moving accesses to sums across the wait for them.
template <int kBlocks>
__device__ inline void pin(float (&sums)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

__device__ inline void pin(Fragment& fragment) {
#pragma unroll
  for (uint32_t& word : fragment) asm volatile("" : "+r"(word)::"memory");
}

// Moves registers from a warpgroup that copies to those that compute.
template <int kRegisters>
__device__ inline void shrink_registers() {
#if PELTON_HOPPER
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

template <int kRegisters>
__device__ inline void grow_registers() {
#if PELTON_HOPPER
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

}  // namespace pelton
