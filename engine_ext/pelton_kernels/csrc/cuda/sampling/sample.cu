// sample: one token per row, by Gumbel-max under top-k, top-p and min-p, without a sort.
// Layout: many blocks per row apply its logits processors, and find the winner with no filter; then
//         one block per row checks it. Every filter keeps the logits above some threshold, so if
//         the winner fails, the answer is the winner among the likelier tokens, with the same
//         noise. The check reads only the chunks of 256 tokens whose peak reaches the threshold.
// Sum:    masses are float32 sums in a fixed order; top-k counts with integer atomics.
// Bound:  hashing the noise; for greedy rows, reading the logits. A row with a grammar waits for
//         its mask for at most `mask_wait_ns`.
#include <cfloat>

#include "sampling/processors.cuh"

namespace pelton {
namespace {

constexpr int kSliceThreads = 256;
constexpr int kResidentSlices = 6;  // on a multiprocessor
constexpr int kRowThreads = 1024;

struct alignas(16) Slice {
  Best winner;
  float peak;    // +inf if a logit is NaN
  bool is_late;  // its mask
};

static_assert(kSampleChunk == 32 * kRunTokens, "a warp reads one chunk at a time");

__device__ bool has_filters(const SamplingRow& row) {
  return row.temperature > 0 && (row.top_k > 0 || row.top_p < 1 || row.min_p > 0);
}

// Unsigned keys in the order of the floats.
__device__ uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float from_order_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// Turns a difference of logits into the base-2 logarithm of their odds.
__device__ float sharpness(float temperature) { return kLog2E / fmaxf(temperature, 1e-30f); }

// The same function as in reference/sampling.py.
class Noise {
 public:
  __device__ explicit Noise(const SamplingRow& row)
      : temperature_(row.temperature), sharpness_(sharpness(row.temperature)) {
    const uint64_t key = mix64(mix64(uint64_t(row.seed_high) << 32 | row.seed_low) + row.position);
    low_key_ = uint32_t(key), high_key_ = fold(uint32_t(key >> 32));
  }

  // Where its two hashes meet, their folds cancel.
  __device__ uint32_t draw(int token) const {
    return fold(scramble(scramble(fold(token + low_key_)) ^ high_key_));
  }

  __device__ float added_to(float logit, uint32_t draw) const {
    const float uniform = fminf(__fmaf_rn(float(draw), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
    // Winners have the smallest values, where the hardware's log(1 - u) loses its precision.
    const float series =
        __fmul_rn(uniform, __fmaf_rn(uniform, __fmaf_rn(uniform, 1 / 3.0f, 0.5f), 1));
    const float exponential = uniform < 1 / 64.0f ? series : -__logf(1 - uniform);
    return __fmaf_rn(-temperature_, __logf(exponential), logit);
  }

  // No larger draw lifts `logit` as far as `score`: the noise is at most -log(uniform). Both
  // margins are wider than any rounding, so even a tie is kept.
  __device__ uint32_t largest_draw(float logit, float score) const {
    const float finite = fminf(score, FLT_MAX), lowered = finite - fabsf(finite) * 0x1p-21f;
    return __float2uint_ru(exp2_fast((logit - lowered) * sharpness_ + 32.01f));
  }

 private:
  __device__ static uint64_t mix64(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  __device__ static uint32_t fold(uint32_t x) { return x ^ x >> 16; }

  __device__ static uint32_t scramble(uint32_t x) {
    x *= 0x85EBCA6B;
    return (x ^ x >> 13) * 0xC2B2AE35;
  }

  uint32_t low_key_, high_key_;
  float temperature_, sharpness_;
};

// A thread's best token, less those that another lane of its warp has already beaten.
struct Race {
  Best winner;

  __device__ void enter(int token, float score) {
    if (score > winner.score) winner = {score, token};
  }

  // Tokens below `floor` stay out.
  __device__ void enter(const Run& run, const Noise& noise, float floor = -INFINITY) {
    const float lead = from_order_key(__reduce_max_sync(__activemask(), order_key(winner.score)));
    const uint32_t largest = noise.largest_draw(run.peak(), lead);
    run.for_each([&](int token, float logit) {
      const uint32_t draw = noise.draw(token);
      if (__builtin_expect(draw <= largest, false) && logit >= floor) {
        enter(token, noise.added_to(logit, draw));
      }
    });
  }
};

// By the lanes of a warp that have a run of the chunk.
__device__ void save_chunk_peak(const Run& run, int end, float* chunk_peaks) {
  const int chunk = run.first_token / kSampleChunk;
  const int lanes = min(32, ceil_div(end - chunk * kSampleChunk, kRunTokens));
  const uint32_t key = __reduce_max_sync(kAllLanes >> (32 - lanes), order_key(run.peak()));
  if (threadIdx.x % 32 == 0) chunk_peaks[chunk] = from_order_key(key);
}

__global__ void __launch_bounds__(kSliceThreads, kResidentSlices)
    race_slices_kernel(const Sampling op, int slice_tokens) {
  let_next_kernel_start();
  const int row = blockIdx.y, begin = blockIdx.x * slice_tokens;
  const int end = min(begin + slice_tokens, op.logits.vocab_size);
  const SamplingRow& settings = op.settings[row];
  const Noise noise(settings);
  const bool greedy = settings.temperature == 0, filters = has_filters(settings);
  const bool adjusts = is_adjusted(settings), has_mask = settings.has_mask;
  const auto run_race = [&](const Logits& logits, bool is_late) {
    Race race;
    float peak = -INFINITY;
    for_each_run(logits, row, begin, end, [&](const Run& run) {
      peak = fmaxf(peak, run.peak());
      if (filters) {
        save_chunk_peak(run, end, op.chunk_peaks + row * ceil_div(logits.vocab_size, kSampleChunk));
      }
      if (!greedy) return race.enter(run, noise);
      run.for_each([&](int token, float logit) { race.enter(token, logit); });
    });
    const Slice slice = {best_of_block(race.winner), max_block(peak), is_late};
    if (threadIdx.x == 0) static_cast<Slice*>(op.slices)[row * gridDim.x + blockIdx.x] = slice;
  };
  wait_for_inputs();
  if (!adjusts && !has_mask) return run_race(op.logits, false);
  if (adjusts) adjust_slice(op, row, begin, end);
  const bool is_late = has_mask && !fetch_mask(op, row, begin, end);
  __syncthreads();
  run_race(processed(op.logits, op, settings), is_late);
}

// One row, with the peak of each of its chunks in shared memory.
struct ChunkedRow {
  Logits logits;
  int row, chunks;
  const float* chunk_peaks;

  // Some logits below `floor` are visited too.
  template <class Visit>
  __device__ void for_each_run_from(float floor, Visit visit) const {
    for_each_run(logits, row, 0, logits.vocab_size, visit,
                 [&](int token) { return chunk_peaks[token / kSampleChunk] >= floor; });
  }

  template <class Visit>
  __device__ void for_each_logit_from(float floor, Visit visit) const {
    for_each_run_from(floor, [&](const Run& run) { run.for_each(visit); });
  }

  // A bound that k chunks reach, and so the k-th largest logit does too.
  __device__ float floor_of_top(int k) const {
    const uint32_t key = order_key(threadIdx.x < chunks ? chunk_peaks[threadIdx.x] : -INFINITY);
    uint32_t floor = 0;
    for (uint32_t bit = 1u << 31; bit >> 16; bit >>= 1) {
      if (__syncthreads_count(key >= (floor | bit)) >= k) floor |= bit;
    }
    return from_order_key(max(floor, order_key(-INFINITY)));
  }
};

// The k-th largest logit, found a byte of its key at a time.
__device__ float kth_largest(const ChunkedRow& row, int k) {
  __shared__ int counts[256], found_digit, found_rank;
  const float floor = row.floor_of_top(k);
  uint32_t prefix = 0, known = 0;
  for (int shift = 24; shift >= (row.logits.is_float ? 0 : 16); shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) found_digit = -1;
    __syncthreads();
    row.for_each_logit_from(floor, [&](int, float x) {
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

__device__ int apply_filters(const ChunkedRow& row, const SamplingRow& settings, int token,
                             float peak) {
  const auto logit_of = [&](int token) { return logit_at(row.logits, row.row, token); };
  const Noise noise(settings);
  const auto winner_from = [&](float floor) {
    Race race;
    row.for_each_run_from(floor, [&](const Run& run) {
      if (run.peak() >= floor) race.enter(run, noise, floor);
    });
    return best_of_block(race.winner).token;
  };
  float logit = logit_of(token);
  if (logit == peak) return token;

  const float top_k_floor = settings.top_k > 0 && settings.top_k < row.logits.vocab_size
                                ? kth_largest(row, settings.top_k)
                                : -INFINITY;
  const float floor =
      fmaxf(top_k_floor, __fmaf_rn(settings.temperature, logf(settings.min_p), peak));
  if (logit < floor) logit = logit_of(token = winner_from(floor));

  const float scale = sharpness(settings.temperature);
  while (settings.top_p < 1 && logit < peak) {
    float total = 0, likelier = 0;
    row.for_each_logit_from(top_k_floor, [&](int, float x) {
      const float weight = exp2_fast(__fmul_rn(x - peak, scale));
      if (x >= top_k_floor) total = __fadd_rn(total, weight);
      if (x > logit) likelier = __fadd_rn(likelier, weight);
    });
    likelier = sum_block(likelier);
    if (likelier < __fmul_rn(settings.top_p, sum_block(total))) break;
    logit = logit_of(token = winner_from(nextafterf(logit, INFINITY)));
  }
  return token;
}

__global__ void __launch_bounds__(kRowThreads) choose_kernel(const Sampling op, int slices) {
  let_next_kernel_start();
  extern __shared__ float chunk_peaks[];
  const int row = blockIdx.x, chunks = ceil_div(op.logits.vocab_size, kSampleChunk);
  const SamplingRow settings = op.settings[row];
  const bool filters = has_filters(settings);
  if (!filters && threadIdx.x >= 32) return;
  wait_for_inputs();
  for (int i = threadIdx.x; filters && i < chunks; i += kRowThreads) {
    chunk_peaks[i] = __ldcg(op.chunk_peaks + row * chunks + i);
  }
  Best winner;
  float peak = -INFINITY;
  bool is_late = false;
  for (int i = threadIdx.x % 32; i < slices; i += 32) {
    const Slice slice = static_cast<const Slice*>(op.slices)[row * slices + i];
    winner.offer(slice.winner);
    peak = fmaxf(peak, slice.peak);
    is_late |= slice.is_late;
  }
  int token = best_of_lanes(winner).token;
  peak = max_lanes(peak);
  if (__any_sync(kAllLanes, is_late)) {
    token = kLate;
  } else if (isinf(peak) || token >= op.logits.vocab_size) {
    token = kNotFinite;
  } else if (filters) {
    __syncthreads();
    const Logits logits = processed(op.logits, op, settings);
    token = apply_filters({logits, row, chunks, chunk_peaks}, settings, token, peak);
  }
  if (threadIdx.x > 0) return;
  op.last_tokens[settings.slot] = op.out[row] = token;
  if (settings.has_penalties) {
    const int64_t first = settings.slot * op.processors.history_width;
    op.processors.histories[first + settings.position] = max(token, 0);
  }
}

template <class T>
void point_from_device(const T*& host) {
  void* mapped;
  check(cudaHostGetDevicePointer(&mapped, const_cast<T*>(host), 0));
  host = static_cast<const T*>(mapped);
}

}  // namespace

void pin(void* memory, size_t bytes) {
  check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped));
}

void unpin(void* memory) { check(cudaHostUnregister(memory)); }

void sample(Sampling op) {
  if (op.processors.masks) {
    point_from_device(op.processors.stamps);
    point_from_device(op.processors.masks);
  }
  const int rows = op.logits.rows, vocab_size = op.logits.vocab_size;
  // Long slices soon have a leader that rules out most tokens.
  const int most = max(1, kResidentSlices * device().multiprocessors / rows);
  const int slice_tokens = ceil_div(vocab_size, most * kSampleSlice) * kSampleSlice;
  const int slices = ceil_div(vocab_size, slice_tokens);
  const int peak_bytes = ceil_div(vocab_size, kSampleChunk) * sizeof(float);
  launch<race_slices_kernel>({dim3(slices, rows), kSliceThreads}, op, slice_tokens);
  launch<choose_kernel>({dim3(rows), kRowThreads, peak_bytes}, op, slices);
}

}  // namespace pelton
