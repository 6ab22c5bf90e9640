// An encoder's ops that work on one row at a time. Sums go lane by lane, then as a tree.
#pragma once

#include "elementwise/activation.h"
#include "elementwise/norm_rope.h"

namespace pelton {
namespace {

// add_layer_norm: out = layer_norm(values + pending). The variance is taken about the mean.
void add_layer_norm(const AddLayerNorm& op, int rows, Pool& pool) {
  const int size = op.values.columns;
  for_each_row(rows, pool, [&](int row, int thread) {
    float* x = static_cast<float*>(pool.scratch(thread, round_up(size, kLanes) * sizeof(float)));
    const Row values(op.values, row), weight(op.weight, 0), bias(op.bias, 0), out(op.out, row);
    Floats sums = {}, squares = {};
    for (int i = 0; i < size; i += kLanes) {
      Floats sum = values.get(i);
      if (op.pending.data) sum += Row(op.pending, row).get(i);
      if (op.pending.data && op.keeps_sum) values.set(i, sum), sum = values.get(i);
      store(x + i, sum);
      sums += sum;
    }
    const float mean = sum_of(sums) / size;
    for (int i = 0; i < size; i += kLanes) {
      const Floats centred = lane_numbers() < size - i ? load(x + i) - mean : Floats{};
      squares = multiply_add(centred, centred, squares);
    }
    const float scale = 1.f / std::sqrt(sum_of(squares) / size + op.eps);
    for (int i = 0; i < size; i += kLanes) {
      out.set(i, multiply_add((load(x + i) - mean) * scale, weight.get(i), bias.get(i)));
    }
  });
}

// rotate_heads: head norms and RoPE in float32, in place.
void rotate_heads(const RotateHeads& op, int rows, Pool& pool) {
  const int size = op.head_size, padded = round_up(size, kLanes), heads = op.qkv.columns / size / 3;
  for_each_row(rows, pool, [&](int row, int thread) {
    float* values = static_cast<float*>(pool.scratch(thread, padded * sizeof(float)));
    const Row work(Matrix{values, Type::float32, 0, padded}, 0);
    for (int head = 0; head < (op.norms[2].weight.data ? 3 : 2) * heads; ++head) {
      const Row own(op.qkv, row, head * size, size);
      own.copy(0, padded, values);
      if (const Norm& norm = op.norms[head / heads]; norm.weight.data) rms_norm(work, norm, work);
      if (head < 2 * heads) rotate(values, op.cos_sin + int64_t(row) * size, size);
      for (int i = 0; i < size; i += kLanes) own.set(i, load(values + i));
    }
  });
}

void apply_pointwise(const ApplyPointwise& op, int rows, Pool& pool) {
  for_each_row(rows, pool, [&](int row, int) {
    const Row x(op.x, row);
    for (int i = 0; i < op.x.columns; i += kLanes) x.set(i, pointwise(x.get(i), op.function));
  });
}

// mean_rows: each of `out`'s rows is the mean of a range of x's, which are added in order.
void mean_rows(const MeanRows& op, int ranges, Pool& pool) {
  for_each_row(ranges, pool, [&](int range, int) {
    const int first = op.first_rows[range], count = op.last_rows[range] + 1 - first;
    for (int i = 0; i < op.x.columns; i += kLanes) {
      Floats sum = {};
      for (int row = first; row < first + count; ++row) sum += Row(op.x, row).get(i);
      Row(op.out, range).set(i, sum / float(count));
    }
  });
}

}  // namespace
}  // namespace pelton
