// add_lora: product += (x times its adapter's `down`, rounded) times that adapter's `up`.
//        A row with no adapter is not touched.
// Sum:   in float32. Over the inputs by lane, then a fixed tree; over the rank in order.
// Tasks: a row and a part; then a row and kSpanColumns outputs.
// Bound: the cache's bandwidth, since each row reads its factors itself.
//
// activate_pairs: the epilogue of a gated GEMM, as a pass of its own to follow add_lora.
#pragma once

#include "elementwise/activation.h"

namespace pelton {
namespace {

constexpr int kRanksAtOnce = 8;
constexpr int kSpanColumns = 1024;
constexpr int kSpanVectors = 4;

struct RowAdapter {
  RowAdapter(const AddLora& op, int row)
      : lora_slot(op.lora_slots[op.slots[row]]), rank(lora_slot < 0 ? 0 : op.ranks[lora_slot]) {}

  int64_t lora_slot;
  int rank;
};

template <class T>
void reduce_row(const AddLora& op, int row, int part, float* reduced) {
  const auto [lora_slot, rank] = RowAdapter(op, row);
  const int inputs = op.x.columns;
  const T* x = static_cast<const T*>(op.x.data) + row * op.x.stride;
  for (int first = 0; first < rank; first += kRanksAtOnce) {
    const T* down = static_cast<const T*>(op.down) +
                    ((lora_slot * op.parts + part) * op.max_rank + first) * inputs;
    Floats sums[kRanksAtOnce] = {};
    for (int input = 0; input < inputs; input += kLanes) {
      const Floats values = load(x + input, inputs - input);
      PELTON_UNROLL for (int k = 0; k < kRanksAtOnce; ++k) {
        sums[k] = multiply_add(load(down + k * inputs + input, inputs - input), values, sums[k]);
      }
    }
    for (int k = 0; k < kRanksAtOnce; ++k) {
      T rounded[kLanes];
      store(rounded, splat(sum_of(sums[k])));
      reduced[first + k] = load(rounded)[0];
    }
  }
}

// For the kSpanVectors vectors of outputs from `column` on.
template <class T>
PELTON_INLINE void expand_vectors(const AddLora& op, const Row& product, const T* up, int rank,
                                  const float* reduced, int column) {
  const int64_t outputs = op.product.columns;
  const int left = outputs - column;
  Floats parts[kSpanVectors], added[kSpanVectors] = {};
  PELTON_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
    parts[v] = load(op.part_of + column + v * kLanes, left - v * kLanes);
  }
  for (int part = 0; part < op.parts; ++part, reduced += op.max_rank) {
    Ints present = {};
    PELTON_UNROLL for (int v = 0; v < kSpanVectors; ++v) present |= parts[v] == splat(part);
    if (!any(present)) continue;
    Floats sums[kSpanVectors] = {};
    for (int k = 0; k < rank; ++k) {
      PELTON_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
        const Floats weights = load(up + k * outputs + column + v * kLanes, left - v * kLanes);
        sums[v] = multiply_add(weights, splat(reduced[k]), sums[v]);
      }
    }
    PELTON_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
      added[v] = parts[v] == splat(part) ? sums[v] : added[v];
    }
  }
  PELTON_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
    product.set(column + v * kLanes, product.get(column + v * kLanes) + added[v]);
  }
}

template <class T>
void add_low_rank_as(const AddLora& op, int rows, Pool& pool) {
  std::vector<int> adapted;  // the rows that have work, those of an adapter together
  for (int row = 0; row < rows; ++row) {
    if (RowAdapter(op, row).rank) adapted.push_back(row);
  }
  if (adapted.empty()) return;
  std::sort(adapted.begin(), adapted.end(), [&](int a, int b) {
    return RowAdapter(op, a).lora_slot < RowAdapter(op, b).lora_slot;
  });
  const int count = adapted.size(), outputs = op.product.columns;
  const auto reduced = [&](int row) { return op.reduced + int64_t(row) * op.parts * op.max_rank; };
  pool.run(op.parts * count, [&](int task, int) {
    const int row = adapted[task % count], part = task / count;
    reduce_row<T>(op, row, part, reduced(row) + part * op.max_rank);
  });
  pool.run(divide_up(outputs, kSpanColumns) * count, [&](int task, int) {
    const int row = adapted[task % count], first = task / count * kSpanColumns;
    const RowAdapter adapter(op, row);
    const T* up = static_cast<const T*>(op.up) + adapter.lora_slot * op.max_rank * outputs;
    const int end = std::min(first + kSpanColumns, outputs);
    for (int column = first; column < end; column += kSpanVectors * kLanes) {
      expand_vectors(op, Row(op.product, row), up, adapter.rank, reduced(row), column);
    }
  });
}

void add_lora(const AddLora& op, int rows, Pool& pool) {
  (op.x.type == Type::bfloat16 ? add_low_rank_as<bf16> : add_low_rank_as<float>)(op, rows, pool);
}

template <class T>
void activate_row(const ActivatePairs& op, int row) {
  const T* pairs = static_cast<const T*>(op.pairs.data) + row * op.pairs.stride;
  for (int column = 0; column < op.out.columns; column += kLanes, pairs += 2 * kLanes) {
    Row(op.out, row)
        .set(column, activate(load_alternate(pairs, 0), load_alternate(pairs, 1), op.activation));
  }
}

void activate_pairs(const ActivatePairs& op, int rows, Pool& pool) {
  const auto run = op.out.type == Type::bfloat16 ? activate_row<bf16> : activate_row<float>;
  pool.run(rows, [&](int row, int) { run(op, row); });
}

}  // namespace
}  // namespace pelton
