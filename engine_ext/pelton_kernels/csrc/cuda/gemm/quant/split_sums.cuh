// Where the two halves of a split K loop meet. Both ways give the float32 sum of the two.
#pragma once

#include "common/pipeline.cuh"

#if PELTON_HOPPER

namespace pelton::quant_sm90 {

__device__ inline void add_to(float (&sums)[4], float4 more) {
  sums[0] = __fadd_rn(sums[0], more.x);
  sums[1] = __fadd_rn(sums[1], more.y);
  sums[2] = __fadd_rn(sums[2], more.z);
  sums[3] = __fadd_rn(sums[3], more.w);
}

// For a block that takes both. The first half's sums wait in local memory, since the longest tiles
// have neither registers nor shared memory for them.
template <int kBlocks>
class KeptSums {
 public:
  __device__ void keep(const float (&sums)[kBlocks][4]) {
    float4* kept = in_memory();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) kept[i] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  }

  __device__ void add(float (&sums)[kBlocks][4]) {
    const float4* kept = in_memory();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) add_to(sums[i], kept[i]);
  }

 private:
  // An index that the compiler cannot know keeps the array out of registers.
  __device__ float4* in_memory() { return kept_ + uniform(threadIdx.y); }

  float4 kept_[kBlocks];
};

// For a pair of blocks. The second writes its sums into the first one's shared memory, once.
struct SumExchange {
  Barrier arrived;
  uint32_t buffer;
  int threads;

  template <int kBlocks>
  __device__ void send(const float (&sums)[kBlocks][4]) const {
    const uint32_t target = in_first_block(place(0)), barrier = in_first_block(arrived.address);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target + i * threads * kBytes),
          "f"(sums[i][0]), "f"(sums[i][1]), "f"(sums[i][2]), "f"(sums[i][3]), "r"(barrier)
          : "memory");
    }
  }

  template <int kBlocks>
  __device__ void receive(float (&sums)[kBlocks][4]) const {
    arrived.wait(0);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) add_to(sums[i], *shared_pointer<float4>(place(i)));
  }

 private:
  static constexpr int kBytes = sizeof(float4);

  __device__ uint32_t place(int block) const {
    return buffer + (block * threads + threadIdx.x) * kBytes;
  }

  __device__ static uint32_t in_first_block(uint32_t address) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(mapped) : "r"(address));
    return mapped;
  }
};

}  // namespace pelton::quant_sm90

#endif
