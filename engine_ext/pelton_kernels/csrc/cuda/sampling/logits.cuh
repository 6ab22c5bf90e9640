// Reading a row of logits, and reductions over a block in a fixed order.
#pragma once

#include <climits>

#include "common/common.cuh"

namespace pelton {

constexpr int kRunTokens = 8;

// Neighbouring logits. Masked tokens, and those past the vocabulary, read as -inf.
struct Run {
  int first_token;
  float logits[kRunTokens];

  // +inf if a logit is NaN.
  __device__ float peak() const {
    float most = logits[0];
#pragma unroll
    for (int i = 1; i < kRunTokens; ++i)
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(most) : "f"(logits[i]));
    return fminf(most, INFINITY);
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRunTokens; ++i) visit(first_token + i, logits[i]);
  }
};

struct EveryRun {
  __device__ bool operator()(int) const { return true; }
};

// Calls visit(run) for this thread's tokens in [begin, end), in ascending order, but reads only the
// runs for whose first token is_wanted() holds. Runs are the same
// for either type, so sums over bf16 logits and over the same values as floats agree.
template <class Visit, class Wanted = EveryRun>
__device__ inline void for_each_run(const Logits& logits, int row, int begin, int end, Visit visit,
                                    Wanted is_wanted = {}) {
  const int step = blockDim.x * kRunTokens;
  const bf16* narrow = static_cast<const bf16*>(logits.data) + row * logits.stride;
  const float* wide = static_cast<const float*>(logits.data) + row * logits.stride;
  const auto fetch = [&](int first) {
    return first < end && !logits.is_float && is_wanted(first) ? load_pack(narrow + first) : Pack{};
  };
  int first = begin + threadIdx.x * kRunTokens;
#pragma unroll 1
  for (Pack bits = fetch(first); first < end; first += step) {
    Run run = {first};
#pragma unroll
    for (int i = 0; i < kRunTokens / 2; ++i) {
      const float2 pair = unpack(bits.pairs[i]);
      run.logits[2 * i] = pair.x, run.logits[2 * i + 1] = pair.y;
    }
    bits = fetch(first + step);
    if (!is_wanted(first)) continue;
    if (logits.is_float | (logits.allowed != nullptr) | (end - first < kRunTokens)) {
      if (logits.is_float) {
#pragma unroll
        for (int i = 0; i < kRunTokens; i += 2) {
          const float2 pair = __ldcg(reinterpret_cast<const float2*>(wide + first + i));
          run.logits[i] = pair.x, run.logits[i + 1] = pair.y;
        }
      }
      unsigned present = (1u << min(end - first, kRunTokens)) - 1;
      if (logits.allowed) {
        present &= __ldcg(logits.allowed + row * logits.allowed_stride + first / 32) >> first % 32;
      }
#pragma unroll
      for (int i = 0; i < kRunTokens; ++i) {
        if (!(present >> i & 1)) run.logits[i] = -INFINITY;
      }
    }
    visit(run);
  }
}

template <class Visit>
__device__ inline void for_each_logit(const Logits& logits, int row, Visit visit) {
  for_each_run(logits, row, 0, logits.vocab_size, [&](const Run& run) { run.for_each(visit); });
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

__device__ inline Best best_of_lanes(Best best) {
  for (int offset = 16; offset > 0; offset /= 2) {
    best.offer({__shfl_xor_sync(kAllLanes, best.score, offset),
                __shfl_xor_sync(kAllLanes, best.token, offset)});
  }
  return best;
}

__device__ inline Best best_of_block(Best value) {
  return reduce_block(value, Best{}, [](Best best) { return best_of_lanes(best); });
}

__device__ inline float logit_at(const Logits& logits, int row, int token) {
  const int64_t offset = row * logits.stride + token;
  return logits.is_float ? __ldcg(static_cast<const float*>(logits.data) + offset)
                         : __bfloat162float(__ldcg(static_cast<const bf16*>(logits.data) + offset));
}

}  // namespace pelton
