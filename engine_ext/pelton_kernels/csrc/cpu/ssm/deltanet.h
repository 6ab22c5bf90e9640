// gated_delta_rule: the convolution, the gated delta rule and the gated norm; and sigmoid_gate.
// Layout: a head's matrix lies in strips of kStrip columns, each [key size][its width].
// Sum:    a position's arithmetic is the same in a prompt, in a decode and when it is applied
//         again: S = fma(k, correction, decay * S), and S's products with k and q add their even
//         and their odd rows in order, then the two.
// Bound:  reading the states for a decode; the FMA rate for a prompt.
#pragma once

#include "ssm/recurrence.h"

namespace pelton {
namespace {

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;

void sigmoid_gate(const SigmoidGate& op, int rows, Pool& pool) {
  for_each_row(rows, pool, [&](int row, int) {
    const Row x(op.x, row), gates(op.gates, row), out(op.out, row);
    for (int i = 0; i < op.x.columns; i += kLanes) {
      out.set(i, times_sigmoid(x.get(i), op.per_row ? splat(gates.get(0)[0]) : gates.get(i)));
    }
  });
}

struct Scalars {
  float decay, strength, key_query, unused;
};

// A row of `updates`, or of a slot's recent ones, which lack q. The scan turns v into the
// correction.
struct UpdateRow {
  UpdateRow(const GatedDeltaRule& op, float* row)
      : keys(row),
        values(keys + op.key_heads * op.key_size),
        scalars(reinterpret_cast<Scalars*>(values + op.value_heads * op.value_size)),
        queries(reinterpret_cast<float*>(scalars + op.value_heads)) {}

  float *keys, *values;
  Scalars* scalars;
  float* queries;
};

float* floats_of(const Matrix& matrix, int64_t row) {
  return static_cast<float*>(matrix.data) + row * matrix.stride;
}

void scale_to(float length, float* x, int size) {
  const float scale = length / std::sqrt(dot(x, x, size) + 1e-6f);
  for (int i = 0; i < size; ++i) x[i] *= scale;
}

// All that needs no state, for one key head and its value heads.
void prepare(const GatedDeltaRule& op, int first_row, int end_row, int head, float* taps) {
  const int size = op.key_size, group = op.value_heads / op.key_heads;
  const int keys = op.key_heads * size, values = group * op.value_size;
  convolve(op, first_row, end_row, head * size, size, op.recent_updates.columns + head * size,
           taps);
  convolve(op, first_row, end_row, keys + head * size, size, head * size, taps);
  convolve(op, first_row, end_row, 2 * keys + head * values, values, keys + head * values, taps);
  for (int row = first_row; row < end_row && op.row_spans[row] >= 0; ++row) {
    const UpdateRow update(op, floats_of(op.updates, row));
    float *q = update.queries + head * size, *k = update.keys + head * size;
    scale_to(1 / std::sqrt(float(size)), q, size);
    scale_to(1, k, size);
    const float key_query = dot(k, q, size);
    for (int h = head * group; h < (head + 1) * group; ++h) {
      const float strength = Row(op.rates, row, h, 1).get(0)[0];
      const float step = Row(op.rates, row, op.value_heads + h, 1).get(0)[0] + op.step_bias[h];
      const float softplus = step > 20 ? step : std::log1p(std::exp(step));
      update.scalars[h] = {std::exp(-std::exp(op.decay_logs[h]) * softplus),
                           1 / (1 + std::exp(-strength)), key_query, 0};
    }
  }
}

// One strip of one head's matrix, and the positions that are still to be applied to it.
class Strip {
 public:
  Strip(int rows, int width, const float* values) : rows_(rows), width_(width), values_(values) {}

  void add(const float* k, const float* correction, float decay) {
    Pending& next = pending_[count_++];
    next.k = k, next.decay = decay;
    for (int j = 0; j < kStripVectors; ++j) next.correction[j] = part(correction, j);
  }

  void write(float* to) { pass<false>(to, nullptr, nullptr); }

  // Sets `recalled` and `queried` to the products with k and q. `to` may be null.
  void multiply(const float* k, const float* q, float* to) { pass<true>(to, k, q); }

  PELTON_INLINE Floats part(const float* row, int j) const {
    return load(row + j * kLanes, width_ - j * kLanes);
  }

  Floats recalled[kStripVectors], queried[kStripVectors];

 private:
  struct Pending {
    Floats correction[kStripVectors];
    const float* k;
    float decay;
  };
  using Sums = Floats[2][kStripVectors];

  template <bool kMultiplies>
  PELTON_INLINE void pass(float* to, const float* k, const float* q) {
    constexpr int kRows = kSums > 12 ? 4 : 2;
    Sums with_k = {}, with_q = {};
    int row = 0;
    for (; width_ == kStrip && row + kRows <= rows_; row += kRows) {
      tile<kMultiplies, kRows, 0>(row, kStrip, to, k, q, with_k, with_q);
    }
    for (; row < rows_; ++row) {
      row % 2 ? tile<kMultiplies, 1, 1>(row, width_, to, k, q, with_k, with_q)
              : tile<kMultiplies, 1, 0>(row, width_, to, k, q, with_k, with_q);
    }
    for (int j = 0; j < kStripVectors; ++j) {
      recalled[j] = with_k[0][j] + with_k[1][j], queried[j] = with_q[0][j] + with_q[1][j];
    }
    if (to) values_ = to, count_ = 0;
  }

  template <bool kMultiplies, int kRows, int kParity>
  PELTON_INLINE void tile(int row, int width, float* to, const float* k, const float* q,
                          Sums& with_k, Sums& with_q) const {
    Floats s[kRows * kStripVectors];
    const auto offset = [&](int n) { return n % kStripVectors * kLanes; };
    const auto place = [&](int n) { return (row + n / kStripVectors) * width + offset(n); };
    PELTON_UNROLL for (int n = 0; n < kRows * kStripVectors; ++n) {
      __builtin_prefetch(values_ + place(n) + 512);
      s[n] = load(values_ + place(n), width - offset(n));
    }
    for (const Pending* p = pending_; p < pending_ + count_; ++p) {
      PELTON_UNROLL for (int n = 0; n < kRows * kStripVectors; ++n) {
        s[n] = multiply_add(splat(p->k[row + n / kStripVectors]), p->correction[n % kStripVectors],
                            s[n] * p->decay);
      }
    }
    PELTON_UNROLL for (int n = 0; n < kRows * kStripVectors; ++n) {
      if (to) store(to + place(n), s[n], width - offset(n));
      if constexpr (kMultiplies) {
        const int i = n / kStripVectors, j = n % kStripVectors, parity = (i + kParity) % 2;
        with_k[parity][j] = multiply_add(s[n], splat(k[row + i]), with_k[parity][j]);
        with_q[parity][j] = multiply_add(s[n], splat(q[row + i]), with_q[parity][j]);
      }
    }
  }

  int rows_, width_, count_ = 0;
  const float* values_;
  Pending pending_[kRecentRows];
};

// Takes the strip that starts at `column` of a value head from the span's base to its end.
void scan(const GatedDeltaRule& op, const StateSpan& span, int head, int column, float* scratch) {
  const int size = op.key_size, width = std::min(kStrip, op.value_size - column);
  const int key = head / (op.value_heads / op.key_heads) * size;
  const int value = head * op.value_size + column, end = span.start + span.length;
  const auto in_state = [&](int64_t state) {
    return op.matrices + (state * op.value_heads * op.value_size + value) * size;
  };
  if (span.source < 0) std::fill_n(scratch, size * width, 0.f);
  Strip strip(size, width, span.source < 0 ? scratch : in_state(span.source));
  const StateSave *save = op.saves + span.first_save, *const last = op.saves + span.end_save;
  for (int position = span.base;; ++position) {
    for (; save < last && save->position == position; ++save) strip.write(in_state(save->state));
    if (position == end) return;
    const int row = span.first_row + position - span.start;
    const UpdateRow update(op, position < span.start
                                   ? floats_of(op.recent_updates, recent_row(span, position))
                                   : floats_of(op.updates, row));
    const Scalars scalars = update.scalars[head];
    float* const values = update.values + value;
    if (position >= span.start) {
      const bool goes_on = position + 1 < end || save < last;
      strip.multiply(update.keys + key, update.queries + key, goes_on ? scratch : nullptr);
      for (int j = 0; j < kStripVectors; ++j) {
        const Floats correction =
            (strip.part(values, j) - strip.recalled[j] * scalars.decay) * scalars.strength;
        store(values + j * kLanes, correction, width - j * kLanes);
        Row(op.out, row, value, width)
            .set(j * kLanes, multiply_add(correction, splat(scalars.key_query),
                                          strip.queried[j] * scalars.decay));
      }
      if (!goes_on) return;
    }
    strip.add(update.keys + key, values, scalars.decay);
  }
}

void gated_norm(const GatedDeltaRule& op, int row) {
  const int channels = op.history.columns;
  for (int first = 0; first < op.out.columns; first += op.value_size) {
    const Row out(op.out, row, first, op.value_size), weight(op.norm.weight, 0);
    const Row gate(op.x, row, channels + first, op.value_size);
    const float scale = inverse_rms(out, op.norm);
    for (int i = 0; i < op.value_size; i += kLanes) {
      out.set(i, out.get(i) * scale * weight.get(i) * times_sigmoid(gate.get(i), gate.get(i)));
    }
  }
}

// Three passes, each of which writes nothing that another task of the same pass reads.
void gated_delta_rule(const GatedDeltaRule& op, int rows, Pool& pool) {
  const int widest = std::max(op.key_size, op.value_heads / op.key_heads * op.value_size);
  const auto scratch = [&](int thread) {
    const int floats = std::max((op.taps + 1) * widest, op.key_size * kStrip);
    return static_cast<float*>(pool.scratch(thread, floats * sizeof(float)));
  };
  const Parts parts(rows, kRowsPerConvolution);
  pool.run(parts.parts * op.key_heads, [&](int task, int thread) {
    const int part = task / op.key_heads;
    prepare(op, parts.begin(part), parts.begin(part + 1), task % op.key_heads, scratch(thread));
  });
  pool.run(count_spans(op) * op.value_heads, [&](int task, int thread) {
    const StateSpan& span = op.spans[task / op.value_heads];
    const int head = task % op.value_heads;
    if (head == 0) save_histories(op, span);
    for (int column = 0; column < op.value_size; column += kStrip) {
      scan(op, span, head, column, scratch(thread));
    }
  });
  finish(op, rows, pool, [&](int row, int) { gated_norm(op, row); });
}

}  // namespace
}  // namespace pelton
