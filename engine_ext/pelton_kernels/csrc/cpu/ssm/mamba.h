// mamba2: the convolution, the selective scan and the gated norm.
// Layout: a head's matrix lies in strips of kLanes columns, each [state size][its width]. A row of
//         `updates` is [x | B | C | dt].
// Sum:    page by page, by the equations in cuda/ssm/mamba_page.cuh, all in float32. Each product
//         adds its terms in order, and a later position enters only as a zero.
// Bound:  reading the states for a decode; the FMA rate for a prompt.
#pragma once

#include "ssm/recurrence.h"

namespace pelton {
namespace {

constexpr int kChannelsPerConvolution = 256;
constexpr int kScanRows = 8;

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
PELTON_INLINE Floats softplus(Floats x) {
  const Floats e = exponential(x < 0 ? x : -x), z = e / (2.f + e);
  Floats series = {};
  for (int power = 15; power > 0; power -= 2)
    series = multiply_add(series, z * z, splat(2.f / power));
  return multiply_add(series, z, larger(x, Floats{}));
}

// Arithmetic on denormal numbers is slow, and a decay soon makes them.
PELTON_INLINE float flushed(float factor) { return factor < 1e-20f ? 0 : factor; }

// Floats at `data`, whose rows and columns lie so far apart.
struct Strided {
  const float* data;
  int row, column;
};

// sums += factors[kRows x count] * strip[count x width]
template <int kRows>
PELTON_INLINE void add_products(Floats (&sums)[kRows], Strided factors, const float* strip,
                                int stride, int width, int count) {
  for (int k = 0; k < count; ++k) {
    __builtin_prefetch(strip + k * stride + 512);
    const Floats values = load(strip + k * stride, width);
    PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
      const float factor = factors.data[r * factors.row + k * factors.column];
      sums[r] = multiply_add(splat(factor), values, sums[r]);
    }
  }
}

// Calls body(first, a constant count) for the rows from `from` and before `until`.
template <class Body>
PELTON_INLINE void for_each_tile(int from, int until, const Body& body) {
  for (int first = from; first < until; first += kScanRows) {
    with_constant<kScanRows>(std::min(kScanRows, until - first),
                             [&](auto rows) { body(first, rows); });
  }
}

// One head's way through one page of a span.
class MambaPage {
 public:
  static int floats(const Mamba2& op) {
    return kPageTokens * (2 * round_up(op.state_size, kLanes) + round_up(op.head_size, kLanes));
  }

  MambaPage(const Mamba2& op, const StateSpan& span, int head, int first, float* scratch)
      : op_(op),
        head_(head),
        first_row_(span.first_row + first - span.start),
        from_(std::max(0, span.start - first)),
        until_(std::min(kPageTokens, span.start + span.length - first)),
        keys_(round_up(op.state_size, kLanes)),
        values_(round_up(op.head_size, kLanes)),
        b_(scratch),
        c_(b_ + kPageTokens * keys_),
        x_(c_ + kPageTokens * keys_) {
    const int size = op.state_size, key = op.out.columns + head / (op.heads / op.groups) * size;
    for (int i = 0; i < until_; ++i) {
      const Matrix& updates = i < from_ ? op.recent_updates : op.updates;
      const int row = i < from_ ? recent_row(span, first + i) : first_row_ + i;
      Row(updates, row, head * op.head_size, op.head_size).copy(0, values_, x_ + i * values_);
      Row(updates, row, key, size).copy(0, keys_, b_ + i * keys_);
      if (i >= from_)
        Row(updates, row, key + op.groups * size, size).copy(0, keys_, c_ + i * keys_);
      weights_[i] = Row(updates, row).value(op.history.columns + head);
    }
    weigh();
  }

  void read(const float* state) const {
    const float skip = op_.skips[head_];
    for (int column = 0; column < op_.head_size; column += kLanes) {
      const int width = std::min(kLanes, op_.head_size - column);
      for_each_tile(from_, until_, [&](int first, auto rows) {
        Floats sums[rows.value] = {};
        add_products(sums, {c_ + first * keys_, keys_, 1}, state + column * op_.state_size, width,
                     width, op_.state_size);
        PELTON_UNROLL for (int r = 0; r < rows.value; ++r) {
          const Floats x = load(x_ + (first + r) * values_ + column);
          sums[r] = multiply_add(sums[r], splat(kept_[first + r]), x * skip);
        }
        add_products(sums, {scores_[first], kPageTokens, 1}, x_ + column, values_, kLanes, until_);
        PELTON_UNROLL for (int r = 0; r < rows.value; ++r) {
          Row(op_.out, first_row_ + first + r, head_ * op_.head_size + column, width)
              .set(0, sums[r]);
        }
      });
    }
  }

  // Only for a page that is whole, and as its last use.
  void advance(const float* state, float* next) {
    for (int i = 0; i < kPageTokens; ++i) {
      for (float* x = x_ + i * values_; x < x_ + (i + 1) * values_; x += kLanes) {
        store(x, load(x) * weights_[i]);
      }
    }
    const float kept = kept_[kPageTokens - 1];
    for (int column = 0; column < op_.head_size; column += kLanes) {
      const int width = std::min(kLanes, op_.head_size - column);
      for_each_tile(0, op_.state_size, [&](int first, auto rows) {
        const int place = column * op_.state_size + first * width;
        Floats sums[rows.value];
        PELTON_UNROLL for (int r = 0; r < rows.value; ++r) {
          sums[r] = load(state + place + r * width, width) * kept;
        }
        add_products(sums, {b_ + first, 1, keys_}, x_ + column, values_, kLanes, kPageTokens);
        PELTON_UNROLL for (int r = 0; r < rows.value; ++r) {
          store(next + place + r * width, sums[r], width);
        }
      });
    }
  }

 private:
  // Turns each dt into the weight that its position has left at the last, and finds the scores.
  void weigh() {
    float decays[kPageTokens], kept = 1;
    const float steepness = -std::exp(op_.decay_logs[head_]);
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats steps = softplus(load(weights_ + i) + op_.step_bias[head_]);
      store(weights_ + i, steps);
      store(decays + i, exponential(steps * steepness));
    }
    for (int i = 0; i < until_; ++i) {
      kept_[i] = kept = flushed(kept * decays[i]);
      for (int j = 0; j < i; ++j) weights_[j] = flushed(weights_[j] * decays[i]);
      for (int j = 0; i >= from_ && j < until_; ++j) {
        scores_[i][j] = j <= i ? dot(c_ + i * keys_, b_ + j * keys_, keys_) * weights_[j] : 0;
      }
    }
  }

  const Mamba2& op_;
  int head_, first_row_;
  int from_, until_;   // the span's own positions
  int keys_, values_;  // the strides of the next three
  float *b_, *c_, *x_;
  float weights_[kPageTokens] = {}, kept_[kPageTokens], scores_[kPageTokens][kPageTokens];
};

// Takes a head from the span's base to its end.
void scan(const Mamba2& op, const StateSpan& span, int head, float* scratch) {
  const int size = op.state_size * op.head_size, end = span.start + span.length;
  const auto in_state = [&](int64_t state) {
    return op.matrices + (state * op.heads + head) * size;
  };
  float* const own = scratch + MambaPage::floats(op);
  if (span.source < 0) std::fill_n(own, size, 0.f);
  const float* state = span.source < 0 ? own : in_state(span.source);
  const StateSave *save = op.saves + span.first_save, *const last = op.saves + span.end_save;
  for (int first = span.base;; first += kPageTokens) {
    for (; save < last && save->position == first; ++save) {
      std::memmove(in_state(save->state), state, size * sizeof(float));
    }
    if (first >= end) return;
    MambaPage page(op, span, head, first, scratch);
    page.read(state);
    if (first + kPageTokens <= end) page.advance(std::exchange(state, own), own);
  }
}

void gate_and_norm(const Mamba2& op, int row, float* scratch) {
  const int width = op.out.columns / op.groups;
  const Row gated(Matrix{scratch, Type::float32, 0, width}, 0);
  for (int first = 0; first < op.out.columns; first += width) {
    const Row out(op.out, row, first, width), gate(op.x, row, op.history.columns + first, width);
    for (int i = 0; i < width; i += kLanes) {
      gated.set(i, out.get(i) * times_sigmoid(gate.get(i), gate.get(i)));
    }
    if (float* weight = static_cast<float*>(op.norm.weight.data)) {
      rms_norm(gated, {{weight + first, Type::float32, 0, width}, op.norm.eps, op.norm.gain}, out);
    } else {
      copy_row(gated, out, width);
    }
  }
}

// Three passes, each of which writes nothing that another task of the same pass reads.
void mamba2(const Mamba2& op, int rows, Pool& pool) {
  const int channels = op.history.columns, steps = op.updates.columns - channels;
  const int floats = std::max({(op.taps + 1) * kChannelsPerConvolution, op.out.columns,
                               MambaPage::floats(op) + op.state_size * op.head_size});
  const auto scratch = [&](int thread) {
    return static_cast<float*>(pool.scratch(thread, floats * sizeof(float)));
  };
  const Parts parts(rows, kRowsPerConvolution);
  const int across = divide_up(channels, kChannelsPerConvolution);
  pool.run(parts.parts * across, [&](int task, int thread) {
    const int first_row = parts.begin(task / across), end_row = parts.begin(task / across + 1);
    const int first = task % across * kChannelsPerConvolution;
    convolve(op, first_row, end_row, first, std::min(kChannelsPerConvolution, channels - first),
             first, scratch(thread), op.filter_bias);
    for (int row = first_row; first == 0 && row < end_row; ++row) {
      copy_row(Row(op.x, row, channels + op.out.columns, op.heads),
               Row(op.updates, row, channels, steps), steps);
    }
  });
  pool.run(count_spans(op) * op.heads, [&](int task, int thread) {
    const StateSpan& span = op.spans[task / op.heads];
    if (task % op.heads == 0) save_histories(op, span);
    scan(op, span, task % op.heads, scratch(thread));
  });
  finish(op, rows, pool, [&](int row, int thread) { gate_and_norm(op, row, scratch(thread)); });
}

}  // namespace
}  // namespace pelton
