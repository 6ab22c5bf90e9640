// What the recurrences share: their convolution, and loading and saving their states.
// A block of a scan takes 64 columns of a span's matrices, and each of its warps holds 16 of them.
#pragma once

#include <algorithm>

#include "common/tensor_core.cuh"

namespace pelton::recurrence {

constexpr int kTaps = 4;
constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kWarpColumns = 16, kBlockColumns = kWarps * kWarpColumns;

// A block takes every so many spans, so that few blocks find no work.
inline dim3 scan_blocks(const Recurrence& op, int of_a_span) {
  return dim3(of_a_span, std::min(op.most_spans, 32));
}

struct alignas(16) Four {
  float at[4];
};

__device__ inline float times_sigmoid(float x, float gate) {
  return __fdividef(x, __fadd_rn(1.0f, exp2_fast(__fmul_rn(gate, -kLog2E))));
}

__device__ inline uint2 load_four(const bf16* source) {
  return __ldcg(reinterpret_cast<const uint2*>(source));
}

__device__ inline Four unpack_four(uint2 bits) {
  return {{unpack(bits.x).x, unpack(bits.x).y, unpack(bits.y).x, unpack(bits.y).y}};
}

// With no branch. log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
__device__ inline float softplus(float x) {
  const float e = exp2_fast(__fmul_rn(fabsf(x), -kLog2E)), z = __fdividef(e, __fadd_rn(2.0f, e));
  float series = 2.0f / 11;
#pragma unroll
  for (int power = 9; power > 0; power -= 2) {
    series = __fmaf_rn(series, __fmul_rn(z, z), 2.0f / power);
  }
  return __fmaf_rn(series, z, fmaxf(x, 0.0f));
}

// To base 2. The least is as good as no memory, and a lower one would blur the others' sum.
__device__ inline float log_decay(float steepness, float step) {
  return fmaxf(__fmul_rn(steepness, step), -128.0f);
}

// Each half of a warp has a page, a position to a lane.
__device__ inline float sum_up_to_lane(float value) {
#pragma unroll
  for (int offset = 1; offset < kPageTokens; offset *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, offset, kPageTokens);
    if (threadIdx.x % kPageTokens >= offset) value = __fadd_rn(value, earlier);
  }
  return value;
}

// The decay between two positions, from such sums.
__device__ inline float between(float log, float other) {
  return exp2_fast(-fabsf(__fsub_rn(log, other)));
}

// Sums that have a column for each position.
using ByPosition = float[2][4];

__device__ inline int position_of(int half, int i) {
  return 8 * half + threadIdx.x % 4 * 2 + i % 2;
}

__device__ inline int lane_row() { return threadIdx.x % 32 / 4; }

__device__ inline int64_t recent_row(const StateSpan& span, int position) {
  return int64_t(span.slot) * kRecentRows + position % kRecentRows;
}

// The convolution's input at a position that is not negative.
__device__ inline const bf16* input_at(const Recurrence& op, const StateSpan& span, int position) {
  if (position >= span.start) {
    return op.x + int64_t(span.first_row + position - span.start) * op.x_width;
  }
  if (position >= span.base) return op.recent_inputs + recent_row(span, position) * op.channels;
  return op.history + (int64_t(span.source + 1) * (kTaps - 1) + position - span.base) * op.channels;
}

// Of four channels. What earlier steps have left is read before the kernel waits for its inputs.
class Convolution {
 public:
  __device__ void begin(const Recurrence& op, const StateSpan& span, int position, int channel) {
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const int earlier = position + t + 1 - kTaps;
      const bool is_old = earlier >= 0 && earlier < span.start;
      inputs_[t] = is_old ? load_four(input_at(op, span, earlier) + channel) : uint2{};
      taps_[t] = __ldg(reinterpret_cast<const float4*>(op.filters) + channel + t);
    }
  }

  // `own` is the position's input, and the span has `before` rows before it.
  __device__ void take(const bf16* own, int row_width, int before) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back <= before) inputs_[kTaps - 1 - back] = load_four(own - back * row_width);
    }
  }

  // Moves on to the next position.
  __device__ void slide(uint2 input) {
#pragma unroll
    for (int t = 0; t < kTaps; ++t) inputs_[t] = t + 1 < kTaps ? inputs_[t + 1] : input;
  }

  __device__ Four silu(Four bias = {}) const {
    Four result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto input = [&](int t) { return unpack_four(inputs_[t]).at[i]; };
      float sum = __fmaf_rn(input(0), taps_[i].x, bias.at[i]);
      sum = __fmaf_rn(input(1), taps_[i].y, sum);
      sum = __fmaf_rn(input(2), taps_[i].z, sum);
      sum = __fmaf_rn(input(3), taps_[i].w, sum);
      result.at[i] = times_sigmoid(sum, sum);
    }
    return result;
  }

 private:
  uint2 inputs_[kTaps] = {};
  float4 taps_[4];  // by channel
};

// A thread's part of one of its block's states, which lie as [blocks][kCount][threads] float4.
template <int kCount>
__device__ float4* in_state(const Recurrence& op, int state) {
  const int64_t block = int64_t(state) * gridDim.x + blockIdx.x;
  return reinterpret_cast<float4*>(op.matrices) + block * (kCount * kThreads) + threadIdx.x;
}

// An earlier step wrote it, so this need not wait for the kernel's inputs.
template <int kCount>
__device__ void load_state(const Recurrence& op, const StateSpan& span, float (&state)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [a, b, c, d] =
        span.source < 0 ? float4{} : __ldcs(in_state<kCount>(op, span.source) + i * kThreads);
    state[i][0] = a, state[i][1] = b, state[i][2] = c, state[i][3] = d;
  }
}

// The blocks of a span share out the channels.
__device__ inline void save_history(const Recurrence& op, const StateSpan& span, StateSave save) {
  const int channels = op.channels;
  for (int channel = (blockIdx.x * kThreads + threadIdx.x) * 8; channel < channels;
       channel += gridDim.x * kThreads * 8) {
    for (int back = 1; back < kTaps && back <= save.position; ++back) {
      store(op.history + (int64_t(save.state + 1) * (kTaps - 1) - back) * channels + channel,
            load_pack(input_at(op, span, save.position - back) + channel));
    }
  }
}

class Saves {
 public:
  __device__ Saves(const Recurrence& op, const StateSpan& span)
      : op_(op), span_(span), next_(span.first_save), position_(due()) {}

  template <int kCount>
  __device__ void write_at(int position, const float (&state)[kCount][4]) {
    for (; position_ == position; ++next_, position_ = due()) {
      float4* const target = in_state<kCount>(op_, op_.saves[next_].state);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        target[i * kThreads] = {state[i][0], state[i][1], state[i][2], state[i][3]};
      }
      save_history(op_, span_, op_.saves[next_]);
    }
  }

 private:
  __device__ int due() const { return next_ < span_.end_save ? op_.saves[next_].position : -1; }

  const Recurrence& op_;
  const StateSpan& span_;
  int next_, position_;
};

}  // namespace pelton::recurrence
