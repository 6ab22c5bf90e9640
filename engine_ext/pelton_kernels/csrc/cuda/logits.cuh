// Reading a row of logits, and reductions over a block in a fixed order.
#pragma once

#include <climits>

#include "common.cuh"

namespace pelton {

// Calls visit(token, logit) for this thread's tokens in [begin, end), in ascending order. A thread
// takes 8 neighbours at a time whatever their type, so sums over bf16 logits and over the same
// values as floats agree. Masked tokens, and those past the vocabulary, read as -inf.
template <class Visit>
__device__ inline void for_each_logit(const Logits& logits, int row, int begin, int end,
                                      Visit visit) {
#pragma unroll 2
  for (int first = begin + threadIdx.x * 8; first < end; first += blockDim.x * 8) {
    const int64_t offset = row * logits.stride + first;
    float2 pairs[4];
    if (logits.is_float) {
      const auto* source = reinterpret_cast<const float2*>(logits.data) + offset / 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = __ldcg(source + i);
    } else {
      const Pack bits = load_pack(static_cast<const bf16*>(logits.data) + offset);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = unpack(bits.pairs[i]);
    }
    unsigned present = (1u << min(end - first, 8)) - 1;
    if (logits.allowed) {
      present &= __ldcg(logits.allowed + row * logits.allowed_stride + first / 32) >> first % 32;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      visit(first + i, present >> i & 1 ? (i % 2 ? pairs[i / 2].y : pairs[i / 2].x) : -INFINITY);
    }
  }
}

// The token with the highest score so far; ties go to the lowest ID.
struct Best {
  float score = -INFINITY;
  int token = INT_MAX;

  __device__ void offer(Best other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
};

// Every thread gets the result. `merge_lanes` reduces over a warp; `nothing` is its identity.
template <class T, class MergeLanes>
__device__ inline T reduce_block(T value, T nothing, MergeLanes merge_lanes) {
  __shared__ alignas(8) char storage[32 * sizeof(T)];
  T* warps = reinterpret_cast<T*>(storage);
  const int lane = threadIdx.x % 32;
  value = merge_lanes(value);
  __syncthreads();
  if (lane == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return merge_lanes(lane < blockDim.x / 32 ? warps[lane] : nothing);
}

__device__ inline float sum_block(float value) {
  return reduce_block(value, 0.0f, [](float x) { return sum_lanes(x); });
}

__device__ inline float max_block(float value) {
  return reduce_block(value, -INFINITY, [](float x) { return max_lanes(x); });
}

__device__ inline Best best_of_block(Best value) {
  return reduce_block(value, Best{}, [](Best best) {
    for (int offset = 16; offset > 0; offset /= 2) {
      best.offer({__shfl_xor_sync(kAllLanes, best.score, offset),
                  __shfl_xor_sync(kAllLanes, best.token, offset)});
    }
    return best;
  });
}

__device__ inline float logit_at(const Logits& logits, int row, int token) {
  const int64_t offset = row * logits.stride + token;
  return logits.is_float ? __ldcg(static_cast<const float*>(logits.data) + offset)
                         : __bfloat162float(__ldcg(static_cast<const bf16*>(logits.data) + offset));
}

}  // namespace pelton
