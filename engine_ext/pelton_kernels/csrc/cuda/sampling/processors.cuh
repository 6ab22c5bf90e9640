// Penalties, biases and grammar masks. A block applies them to its own slice of one row, and
// leaves the result in the workspace. The model's logits stay as they are, for log probabilities.
#pragma once

#include "sampling/logits.cuh"

namespace pelton {

__device__ inline bool is_adjusted(const SamplingRow& row) {
  return row.has_penalties || row.biases;
}

__device__ inline Logits processed(Logits logits, const Sampling& op, const SamplingRow& row) {
  if (is_adjusted(row)) logits.data = op.adjusted, logits.is_float = true;
  if (row.has_mask) logits.allowed = op.allowed, logits.allowed_stride = op.processors.mask_words;
  return logits;
}

// The sign bit of a token's word says that the history has it. The rest counts it in the output.
__device__ inline void count_history(const LogitsProcessors& processors, const SamplingRow& row,
                                     int begin, int end, int* counts) {
  for (int token = begin + threadIdx.x * 4; token < end; token += blockDim.x * 4) {
    *reinterpret_cast<int4*>(counts + token) = {};
  }
  __syncthreads();
  const int* history = processors.histories + row.slot * processors.history_width;
  const int prompt_tokens = row.prompt_tokens, length = row.position;
  const int first = row.repetition_penalty == 1 ? prompt_tokens : 0;
  for (int i = first + threadIdx.x; i < length; i += blockDim.x) {
    const int token = __ldcg(history + i);
    if (token < begin || token >= end) continue;
    atomicOr(counts + token, INT_MIN);
    if (i >= prompt_tokens) atomicAdd(counts + token, 1);
  }
  __syncthreads();
}

__device__ inline float penalized(float logit, int count, const SamplingRow& row) {
  const float repetition = row.repetition_penalty;
  logit = logit > 0 ? __fdiv_rn(logit, repetition) : __fmul_rn(logit, repetition);
  logit = __fsub_rn(logit, __fmul_rn(row.frequency_penalty, float(count)));
  return count ? __fsub_rn(logit, row.presence_penalty) : logit;
}

// The row of `op.adjusted` first holds the counts, which its logits then replace.
__device__ inline void adjust_slice(const Sampling& op, int index, int begin, int end) {
  const SamplingRow& row = op.settings[index];
  const bool has_penalties = row.has_penalties;
  float* adjusted = op.adjusted + index * op.logits.stride;
  if (has_penalties)
    count_history(op.processors, row, begin, end, reinterpret_cast<int*>(adjusted));
  for_each_run(op.logits, index, begin, end, [&](Run run) {
#pragma unroll
    for (int i = 0; i < kRunTokens; i += 4) {
      float* values = run.logits + i;
      auto* target = reinterpret_cast<float4*>(adjusted + run.first_token + i);
      if (has_penalties && run.first_token + i < end) {
        const int4 four = __ldcg(reinterpret_cast<const int4*>(target));
        const int counts[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (counts[j]) values[j] = penalized(values[j], counts[j] & INT_MAX, row);
        }
      }
      *target = {values[0], values[1], values[2], values[3]};
    }
  });
  __syncthreads();
  // A token has one finite bias at most, so the order of these additions does not matter.
  const Bias* biases = op.processors.biases + row.slot * op.processors.bias_width;
  for (int i = threadIdx.x; i < row.biases; i += blockDim.x) {
    const Bias bias = biases[i];
    if (begin <= bias.token && bias.token < end) atomicAdd(adjusted + bias.token, bias.value);
  }
}

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline uint64_t acquire_from_host(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

// Copies the slice's mask from host memory. The host writes a mask and then its stamp, so the mask
// is whole unless this returns false.
__device__ inline bool fetch_mask(const Sampling& op, int index, int begin, int end) {
  const SamplingRow& row = op.settings[index];
  const LogitsProcessors& processors = op.processors;
  bool missing = false;
  if (threadIdx.x == 0) {
    const uint64_t stamp = uint64_t(row.position) << 32 | uint32_t(row.mask_placing);
    const uint64_t started = nanoseconds();
    do {
      missing = acquire_from_host(processors.stamps + row.mask_row) != stamp;
    } while (missing && nanoseconds() - started < row.mask_wait_ns);
  }
  missing = __syncthreads_or(missing);
  const int64_t words = processors.mask_words;
  const auto* source = reinterpret_cast<const int4*>(processors.masks + row.mask_row * words);
  auto* target = reinterpret_cast<int4*>(op.allowed + index * words);
  for (int i = begin / 128 + threadIdx.x; i < ceil_div(end, 128); i += blockDim.x) {
    target[i] = __ldcv(source + i);
  }
  return !missing;
}

}  // namespace pelton
