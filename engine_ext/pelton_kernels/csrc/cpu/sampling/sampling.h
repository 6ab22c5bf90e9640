// sample and log_probabilities, one row per task. reference/sampling.py defines the choice.
#pragma once

#include "common/vector.h"

namespace pelton {
namespace {

// Integers that sort as their floats do.
int32_t rank_of(float value) {
  value += 0.f;  // the two zeros are one
  const int32_t bits = read<int32_t>(&value);
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

float with_rank(int32_t rank) {
  const int32_t bits = rank < 0 ? rank ^ INT32_MAX : rank;
  return read<float>(&bits);
}

// A row in float32, padded to whole vectors. Padding and forbidden tokens are -inf.
struct Logits {
  Logits(const Matrix& matrix, int row, Pool& pool, int thread)
      : tokens(matrix.columns),
        size(round_up(tokens, kLanes)),
        values(static_cast<float*>(pool.scratch(thread, 2 * size * sizeof(float)))),
        weights(values + size) {
    const Row source(matrix, row);
    for (int i = 0; i < size; i += kLanes) store(values + i, source.get(i));
    std::fill(values + tokens, values + size, -INFINITY);
  }

  // A drafter's rows also read positions that were never written.
  bool is_token(int32_t value) const { return 0 <= value && value < tokens; }

  void penalize(const int32_t* history, const SamplingRow& row) {
    float* counts = weights;  // of each token in the output; -1 once it is penalized
    std::fill(counts, counts + size, 0.f);
    for (int i = row.prompt_tokens; i < row.position; ++i) {
      if (is_token(history[i])) ++counts[history[i]];
    }
    for (int i = 0; i < row.position; ++i) {
      if (!is_token(history[i]) || counts[history[i]] < 0) continue;
      const float count = std::exchange(counts[history[i]], -1.f);
      float& logit = values[history[i]];
      logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
      logit -= row.frequency_penalty * count;
      if (count) logit -= row.presence_penalty;
    }
  }

  void add(const Bias* biases, int count) {
    for (int i = 0; i < count; ++i) {
      if (biases[i].token < tokens) values[biases[i].token] += biases[i].value;
    }
  }

  void mask(const int32_t* allowed) {
    for (int i = 0; i < size; i += kLanes) {
      const Ints bits = Ints{} + (allowed[i / 32] >> i % 32);
      store(values + i, (bits >> lane_numbers() & 1) != 0 ? load(values + i) : splat(-INFINITY));
    }
  }

  void find_peak() {
    Floats peaks = splat(-INFINITY);
    for (int i = 0; i < size; i += kLanes) {
      const Floats logits = load(values + i);
      peaks = larger(logits == logits ? logits : splat(INFINITY), peaks);
    }
    peak = largest_of(peaks);
  }

  int first_peak() const {
    int token = 0;
    while (!any(load(values + token) == peak)) token += kLanes;
    while (values[token] != peak) ++token;
    return token;
  }

  void weigh(float temperature) {
    for (int i = 0; i < size; i += kLanes) {
      store(weights + i, exponential((load(values + i) - peak) / temperature));
    }
  }

  // The weight, or else the number, of the tokens at or above a floor.
  template <bool kByWeight>
  float total_from(float floor) const {
    constexpr int kRun = 32 * kLanes;  // short sums keep the small weights from being lost
    double total = 0;
    for (int first = 0; first < size; first += kRun) {
      Floats sums = {};
      for (int i = first; i < std::min(size, first + kRun); i += kLanes) {
        sums += load(values + i) >= floor ? (kByWeight ? load(weights + i) : splat(1)) : Floats{};
      }
      total += sum_of(sums);
    }
    return float(total);
  }

  // The highest floor, from `lowest` up, that keeps at least this total.
  template <bool kByWeight>
  float floor_keeping(float total, float lowest) const {
    int64_t low = rank_of(lowest), high = rank_of(peak);
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      if (total_from<kByWeight>(with_rank(int32_t(middle))) >= total) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return with_rank(int32_t(low));
  }

  int tokens, size;
  float *values, *weights;
  float peak = 0;  // +inf if a logit is NaN
};

float filter_floor(const Logits& logits, const SamplingRow& row) {
  float floor = -INFINITY;
  if (row.top_k > 0) floor = logits.floor_keeping<false>(row.top_k, floor);
  if (row.top_p >= 1) return floor;
  return logits.floor_keeping<true>(row.top_p * logits.total_from<true>(floor), floor);
}

uint64_t mix64(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

PELTON_INLINE Words mix32(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// With u a token's uniform draw, its noise is at most -log(u), so it can win only if weight / u
// reaches a bar set by the best score so far. The few that do are scored in double precision.
int draw(const Logits& logits, const SamplingRow& row, float floor) {
  const uint64_t key = mix64(mix64(uint64_t(row.seed_high) << 32 | row.seed_low) + row.position);
  const double temperature = row.temperature;
  double best = -INFINITY;
  float bar = 0.04f;  // the likeliest token's noise is never below log(0.04)
  int winner = -1;
  for (int i = 0; i < logits.size; i += kLanes) {
    const Words tokens = Words(lane_numbers() + i);
    const Words bits = mix32(mix32(tokens + uint32_t(key)) ^ uint32_t(key >> 32));
    const Floats low_draws = __builtin_convertvector(Ints(bits >> 1), Floats) * 0x1p-31f;
    const Floats weights = load(logits.values + i) >= floor ? load(logits.weights + i) : Floats{};
    const Ints hopeful = weights > low_draws * bar;
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const double logit = logits.values[i + lane];
      if (!hopeful[lane] || std::exp((logit - logits.peak) / temperature) < row.min_p) continue;
      const double noise = -std::log(-std::log1p(-(bits[lane] + 0.5) * 0x1p-32));
      const double score = logit + temperature * noise;
      if (score <= best) continue;
      best = score;
      winner = i + lane;
      bar = std::max(bar, float(0.999 * std::exp((logit - logits.peak) / temperature + noise)));
    }
  }
  return winner;
}

int choose(Logits logits, const SamplingRow& row, const LogitsProcessors& processors) {
  if (row.has_penalties) {
    logits.penalize(processors.histories + row.slot * processors.history_width, row);
  }
  logits.add(processors.biases + row.slot * processors.bias_width, row.biases);
  if (row.has_mask) {
    const uint64_t stamp = __atomic_load_n(processors.stamps + row.mask_row, __ATOMIC_ACQUIRE);
    if (stamp != (uint64_t(row.position) << 32 | uint32_t(row.mask_placing))) return kLate;
    logits.mask(processors.masks + row.mask_row * processors.mask_words);
  }
  logits.find_peak();
  if (!std::isfinite(logits.peak)) return kNotFinite;
  if (row.temperature == 0) return logits.first_peak();
  logits.weigh(row.temperature);
  return draw(logits, row, filter_floor(logits, row));
}

void sample(const Sample& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row, int thread) {
    op.out[row] = choose(Logits(op.logits, row, pool, thread), op.settings[row], op.processors);
  });
  for (int i = 0; i < rows; ++i) {
    const SamplingRow& row = op.settings[i];
    op.last_tokens[row.slot] = op.out[i];
    if (row.has_penalties) {
      op.processors.histories[row.slot * op.processors.history_width + row.position] =
          std::max(op.out[i], 0);
    }
  }
}

void log_probabilities(const LogProbabilities& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row, int thread) {
    Logits logits(op.logits, row, pool, thread);
    logits.find_peak();
    logits.weigh(1);
    const float log_total =
        std::isfinite(logits.peak) ? std::log(logits.total_from<true>(-INFINITY)) : NAN;
    const auto value_of = [&](int token) { return logits.values[token] - logits.peak - log_total; };
    op.chosen_values[row] = value_of(std::max(op.chosen[row], 0));

    // A heap of (-rank, token), whose top is the least likely token kept.
    std::vector<std::pair<int64_t, int>> top;
    for (int token = 0; op.count && token < op.logits.columns; ++token) {
      if (int(top.size()) == op.count) {
        if (!(logits.values[token] > logits.values[top.front().second])) continue;
        std::pop_heap(top.begin(), top.end());
        top.pop_back();
      }
      top.emplace_back(-int64_t(rank_of(logits.values[token])), token);
      std::push_heap(top.begin(), top.end());
    }
    std::sort_heap(top.begin(), top.end());
    for (int i = 0; i < op.count; ++i) {
      op.top_ids[int64_t(row) * op.count + i] = top[i].second;
      op.top_values[int64_t(row) * op.count + i] = value_of(top[i].second);
    }
  });
}

}  // namespace
}  // namespace pelton
