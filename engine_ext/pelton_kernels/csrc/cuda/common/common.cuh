// Launching, bf16 packs and reductions.
#pragma once

#include <string>

#include "launchers.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PELTON_HOPPER 1
#else
#define PELTON_HOPPER 0
#endif

namespace pelton {

constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kGroupThreads = 128;  // of a warpgroup

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

struct Device {
  bool hopper;  // whether the code that runs is the sm_90a build
  int multiprocessors;
};

const Device& device();

// On Hopper a kernel may start while the ones before it still run. Until it has called
// wait_for_inputs() it writes nothing and reads only what no kernel of this step writes, unless
// the kernel before it has waited on its behalf.
__device__ inline void let_next_kernel_start() {
#if PELTON_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_inputs() {
#if PELTON_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool starts_early = true;
};

template <auto kKernel, class... Args>
void launch(const Grid& grid, const Args&... args) {
  static int shared_limit = 0;
  if (grid.shared_bytes > shared_limit) {
    shared_limit = grid.shared_bytes;
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit));
  }
  // Kernels can share a multiprocessor only if they divide its memory with L1 in the same way.
  static const cudaError_t carved = cudaFuncSetAttribute(
      kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  check(carved);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = grid.starts_early;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes),
                               current_stream(), attributes};
  config.numAttrs = !device().hopper ? 0 : grid.cluster > 1 ? 2 : 1;
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

__device__ inline uint32_t pack(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline float2 unpack(uint32_t bits) {
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}

// Neighbouring bf16 values that move in one access.
template <int kCount>
struct alignas(4 * kCount) Pairs {
  uint32_t pairs[kCount];
};

using Pack = Pairs<4>;

// Reads through L2 alone, so never a line that an overlapping kernel left in L1.
__device__ inline Pack load_pack(const bf16* source) {
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(source));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

// For weights, which no kernel writes, and which may so stay in L1.
__device__ inline Pack load_constant(const bf16* source) {
  const uint4 bits = __ldg(reinterpret_cast<const uint4*>(source));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

__device__ inline uint32_t load_pair(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint32_t*>(source));
}

__device__ inline void load(Pack& out, const bf16* source) { out = load_pack(source); }
__device__ inline void load(Pairs<1>& out, const bf16* source) { out = {load_pair(source)}; }

template <int kCount>
__device__ inline void store(bf16* target, Pairs<kCount> values) {
  *reinterpret_cast<Pairs<kCount>*>(target) = values;
}

__device__ inline void store(bf16* target, uint32_t pair) {
  *reinterpret_cast<uint32_t*>(target) = pair;
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

constexpr float kLog2E = 1.44269504088896340736f;

// Every lane of each aligned group of `lanes` gets the same bits.
__device__ inline float sum_lanes(float value, int lanes = 32) {
  for (int offset = lanes / 2; offset > 0; offset /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

__device__ inline float max_lanes(float value, int lanes = 32) {
  for (int offset = lanes / 2; offset > 0; offset /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

// By whole blocks. In the last of them, what the others have written can be read.
__device__ inline bool is_last_to_arrive(int* arrivals, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    unsigned earlier;  // the count wraps to zero, ready for the next launch
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(blocks - 1)
                 : "memory");
    last = earlier == blocks - 1;
  }
  return __syncthreads_or(last);
}

__device__ inline int64_t kv_offset(const KvCache& kv, int page, int head) {
  return (int64_t(page) * kv.heads + head) * (2 * kPageTokens * kv.head_size);
}

// The keys of one head in a page; its values follow.
template <class Element, int kHeadSize>
__device__ inline const Element* kv_page(const KvCache& kv, int page, int head) {
  const KvCache sized = {kv.data, kv.heads, kHeadSize};
  return static_cast<const Element*>(kv.data) + kv_offset(sized, page, head);
}

}  // namespace pelton
