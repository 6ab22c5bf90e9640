// sample: one token per row, by Gumbel-max under top-k, top-p and min-p, without a sort.
// Layout: many blocks per row find the winner with no filter; then one block per row checks it.
//         Every filter keeps the logits above some threshold, so if the winner fails, the answer is
//         the winner among the likelier tokens, with the same noise. Top-p 0.9 needs a second look
//         at one row in ten.
// Sum:    masses are float32 sums in a fixed order; top-k counts with integer atomics.
// Bound:  hashing the noise; for greedy rows, reading the logits.
#include "logits.cuh"

namespace pelton {
namespace {

constexpr int kSliceThreads = 256;
constexpr int kRowThreads = 1024;

struct alignas(16) Slice {
  Best winner;
  float peak;  // +inf if a logit is NaN
};

// The same function as in reference/sampling.py.
class Noise {
 public:
  __device__ explicit Noise(const SamplingRow& row)
      : key_(mix64(mix64(uint64_t(row.seed_high) << 32 | row.seed_low) + row.position)),
        temperature_(row.temperature) {}

  __device__ float added_to(float logit, int token) const {
    const uint32_t bits = mix32(mix32(token + uint32_t(key_)) ^ uint32_t(key_ >> 32));
    const float uniform = fminf(__fmaf_rn(float(bits), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
    // Winners have the smallest values, where the hardware's log(1 - u) loses its precision.
    const float series =
        __fmul_rn(uniform, __fmaf_rn(uniform, __fmaf_rn(uniform, 1 / 3.0f, 0.5f), 1));
    const float exponential = uniform < 1 / 64.0f ? series : -__logf(1 - uniform);
    return __fmaf_rn(-temperature_, __logf(exponential), logit);
  }

 private:
  __device__ static uint64_t mix64(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  __device__ static uint32_t mix32(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  uint64_t key_;
  float temperature_;
};

__global__ void __launch_bounds__(kSliceThreads)
    race_slices_kernel(const Logits logits, const SamplingRow* settings, Slice* slices) {
  let_next_kernel_start();
  const int row = blockIdx.y, begin = blockIdx.x * kSampleSlice;
  const int end = min(begin + kSampleSlice, logits.vocab_size);
  const Noise noise(settings[row]);
  const bool greedy = settings[row].temperature == 0;
  wait_for_inputs();
  Best winner;
  float peak = -INFINITY;
  const auto enter = [&](int token, float logit, float score) {
    peak = fmaxf(peak, fminf(logit, INFINITY));
    if (score > winner.score) winner = {score, token};
  };
  if (greedy) {
    for_each_logit(logits, row, begin, end, [&](int token, float x) { enter(token, x, x); });
  } else {
    for_each_logit(logits, row, begin, end,
                   [&](int token, float x) { enter(token, x, noise.added_to(x, token)); });
  }
  const Slice slice = {best_of_block(winner), max_block(peak)};
  if (threadIdx.x == 0) slices[row * gridDim.x + blockIdx.x] = slice;
}

// Unsigned keys in the order of the floats.
__device__ uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float from_order_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// The k-th largest logit, found a byte of its key at a time.
__device__ float kth_largest(const Logits& logits, int row, int k) {
  __shared__ int counts[256], found_digit, found_rank;
  // Each thread's own peak is at least `floor`, so smaller logits cannot be among the first k.
  float own_peak = -INFINITY;
  for_each_logit(logits, row, 0, logits.vocab_size,
                 [&](int, float x) { own_peak = fmaxf(own_peak, x); });
  const float floor = k <= kRowThreads ? -max_block(-own_peak) : -INFINITY;
  uint32_t prefix = 0, known = 0;
  for (int shift = 24; shift >= (logits.is_float ? 0 : 16); shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) found_digit = -1;
    __syncthreads();
    for_each_logit(logits, row, 0, logits.vocab_size, [&](int, float x) {
      const uint32_t key = order_key(x);
      if (x >= floor && x > -INFINITY && (key & known) == prefix) {
        atomicAdd(counts + (key >> shift & 255), 1);
      }
    });
    __syncthreads();
    if (threadIdx.x < 256) {
      int above = 0;
      for (int digit = threadIdx.x + 1; digit < 256; ++digit) above += counts[digit];
      if (above < k && k <= above + counts[threadIdx.x]) {
        found_digit = threadIdx.x;
        found_rank = k - above;
      }
    }
    __syncthreads();
    if (found_digit < 0) return -INFINITY;  // fewer than k tokens are possible at all
    prefix |= uint32_t(found_digit) << shift;
    known |= 255u << shift;
    k = found_rank;
    __syncthreads();
  }
  return from_order_key(prefix);
}

__device__ int apply_filters(const Logits& logits, int row, const SamplingRow& settings, int token,
                             float peak) {
  const Noise noise(settings);
  const auto winner_from = [&](float floor) {
    Best winner;
    for_each_logit(logits, row, 0, logits.vocab_size, [&](int candidate, float x) {
      if (x >= floor) winner.offer({noise.added_to(x, candidate), candidate});
    });
    return best_of_block(winner).token;
  };
  float logit = logit_at(logits, row, token);
  if (logit == peak) return token;

  const float top_k_floor = settings.top_k > 0 && settings.top_k < logits.vocab_size
                                ? kth_largest(logits, row, settings.top_k)
                                : -INFINITY;
  const float floor =
      fmaxf(top_k_floor, __fmaf_rn(settings.temperature, logf(settings.min_p), peak));
  if (logit < floor) logit = logit_at(logits, row, token = winner_from(floor));

  const float scale = kLog2E / fmaxf(settings.temperature, 1e-30f);
  while (settings.top_p < 1 && logit < peak) {
    float total = 0, likelier = 0;
    for_each_logit(logits, row, 0, logits.vocab_size, [&](int, float x) {
      const float weight = exp2_fast(__fmul_rn(x - peak, scale));
      if (x >= top_k_floor) total = __fadd_rn(total, weight);
      if (x > logit) likelier = __fadd_rn(likelier, weight);
    });
    likelier = sum_block(likelier);
    if (likelier < __fmul_rn(settings.top_p, sum_block(total))) break;
    logit = logit_at(logits, row, token = winner_from(nextafterf(logit, INFINITY)));
  }
  return token;
}

__global__ void __launch_bounds__(kRowThreads)
    choose_kernel(const Logits logits, const SamplingRow* all_settings, const Slice* slices,
                  int* last_tokens, int* out) {
  let_next_kernel_start();
  const int row = blockIdx.x, count = ceil_div(logits.vocab_size, kSampleSlice);
  const SamplingRow settings = all_settings[row];
  wait_for_inputs();
  Best winner;
  float peak = -INFINITY;
  for (int i = threadIdx.x; i < count; i += kRowThreads) {
    const Slice slice = slices[row * count + i];
    winner.offer(slice.winner);
    peak = fmaxf(peak, slice.peak);
  }
  int token = best_of_block(winner).token;
  peak = max_block(peak);
  if (isinf(peak) || token >= logits.vocab_size) {
    token = -1;
  } else if (settings.temperature > 0 &&
             (settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0)) {
    token = apply_filters(logits, row, settings, token, peak);
  }
  if (threadIdx.x == 0) last_tokens[settings.slot] = out[row] = token;
}

}  // namespace

void sample(const Logits& logits, const SamplingRow* settings, void* workspace, int* last_tokens,
            int* out, cudaStream_t stream) {
  Slice* slices = static_cast<Slice*>(workspace);
  const dim3 blocks(ceil_div(logits.vocab_size, kSampleSlice), logits.rows);
  launch<race_slices_kernel>({blocks, kSliceThreads}, stream, logits, settings, slices);
  launch<choose_kernel>({dim3(logits.rows), kRowThreads}, stream, logits, settings, slices,
                        last_tokens, out);
}

}  // namespace pelton
