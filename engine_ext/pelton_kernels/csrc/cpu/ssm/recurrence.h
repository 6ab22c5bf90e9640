// What the recurrences share: their convolution, and keeping their histories and recent rows.
#pragma once

#include "elementwise/activation.h"
#include "elementwise/norm_rope.h"

namespace pelton {
namespace {

constexpr int kRowsPerConvolution = 32;

float dot(const float* a, const float* b, int size) {
  Floats sum = {};
  for (int i = 0; i < size; i += kLanes) {
    sum = multiply_add(load(a + i, size - i), load(b + i, size - i), sum);
  }
  return sum_of(sum);
}

int count_spans(const Recurrence& op) {
  int spans = 0;
  while (spans < op.most_spans && op.spans[spans].length) ++spans;
  return spans;
}

int recent_row(const StateSpan& span, int position) {
  return span.slot * kRecentRows + position % kRecentRows;
}

// Of a position that is not negative.
Row input_at(const Recurrence& op, const StateSpan& span, int position, int first, int size) {
  if (position >= span.start) return Row(op.x, span.first_row + position - span.start, first, size);
  if (position >= span.base) return Row(op.recent_inputs, recent_row(span, position), first, size);
  return Row(op.history, (span.source + 1) * (op.taps - 1) + position - span.base, first, size);
}

// SiLU of the convolution of `size` channels from `first`, into `updates` at `column`. `taps` has
// room for one more than each channel's.
void convolve(const Recurrence& op, int first_row, int end_row, int first, int size, int column,
              float* taps, const float* bias = nullptr) {
  for (int i = 0; i < size; ++i) {
    for (int t = 0; t < op.taps; ++t) taps[t * size + i] = op.filters[(first + i) * op.taps + t];
  }
  const Row sums(Matrix{taps + op.taps * size, Type::float32, 0, size}, 0);
  for (int row = first_row; row < end_row && op.row_spans[row] >= 0; ++row) {
    const StateSpan& span = op.spans[op.row_spans[row]];
    for (int i = 0; i < size; i += kLanes) {
      sums.set(i, bias ? load(bias + first + i, size - i) : Floats{});
    }
    for (int t = 0; t < op.taps; ++t) {
      const int position = span.start + row - span.first_row + t + 1 - op.taps;
      if (position < 0) continue;
      const Row x = input_at(op, span, position, first, size);
      for (int i = 0; i < size; i += kLanes) {
        sums.set(i, multiply_add(x.get(i), load(taps + t * size + i, size - i), sums.get(i)));
      }
    }
    const Row out(op.updates, row, column, size);
    for (int i = 0; i < size; i += kLanes) out.set(i, times_sigmoid(sums.get(i), sums.get(i)));
  }
}

void copy_row(Row from, Row to, int size) {
  for (int i = 0; i < size; i += kLanes) to.set(i, from.get(i));
}

void save_histories(const Recurrence& op, const StateSpan& span) {
  const int channels = op.history.columns;
  for (int s = span.first_save; s < span.end_save; ++s) {
    for (int back = 1; back < op.taps; ++back) {
      const int position = op.saves[s].position - back;
      if (position < 0) break;
      copy_row(input_at(op, span, position, 0, channels),
               Row(op.history, (op.saves[s].state + 1) * (op.taps - 1) - back), channels);
    }
  }
}

// Calls gate(row, thread) for each live row. The last rows of a span become its slot's recent ones.
template <class Gate>
void finish(const Recurrence& op, int rows, Pool& pool, const Gate& gate) {
  const int channels = op.history.columns, width = op.recent_updates.columns;
  for_each_row(rows, pool, [&](int row, int thread) {
    if (op.row_spans[row] < 0) {
      for (int i = 0; i < op.out.columns; i += kLanes) Row(op.out, row).set(i, Floats{});
      return;
    }
    gate(row, thread);
    const StateSpan& span = op.spans[op.row_spans[row]];
    if (row + kRecentRows < span.first_row + span.length) return;
    const int recent = recent_row(span, span.start + row - span.first_row);
    copy_row(Row(op.x, row, 0, channels), Row(op.recent_inputs, recent), channels);
    copy_row(Row(op.updates, row, 0, width), Row(op.recent_updates, recent), width);
  });
}

}  // namespace
}  // namespace pelton
