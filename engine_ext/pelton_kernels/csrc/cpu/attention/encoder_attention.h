// encoder_attention: each row attends to all the rows of its item.
// Layout: an item's keys and values are packed like weights, so both steps are the GEMM's tile. Its
//         scores come out in the layout in which the second step takes its rows.
// Sum:    in float32, key by key from the item's first. The softmax takes a whole row at once, and
//         its weights are rounded to the type in which the GEMM takes activations.
// Tasks:  one head for up to kItemRows rows of an item.
// Bound:  multiply-adds.
#pragma once

#include "gemm/linear.h"

namespace pelton {
namespace {

constexpr int kItemRows = 20 * kTileRows;

// One head of one item. `keys` and `size` are padded to whole panels.
struct ItemHead {
  ItemHead(const EncoderAttention& op, int first, int rows, int head)
      : op(op), first(first), rows(rows), head(head), head_size(op.out.columns / op.heads) {}

  // Of q (0), k (1) or v (2). A row past the item's last reads as zeros.
  Row row(int part, int index) const {
    return Row(op.qkv, first + std::min(index, rows - 1), (part * op.heads + head) * head_size,
               index < rows ? head_size : 0);
  }

  const EncoderAttention& op;
  const int first, rows, head, head_size;
  const int keys = round_up(rows, kPanel), size = round_up(head_size, kPanel);
};

// The keys are the outputs of their panels, and the inputs of the values'.
template <class T>
void pack_item(const ItemHead& item, T* __restrict keys, T* __restrict values) {
  constexpr int kTogether = 4 / sizeof(T);
  for (int key = 0; key < item.keys; ++key) {
    T* panel = keys + int64_t(key / kPanel) * kPanel * item.size;
    for (int first = 0; first < item.size; first += kPanel) {
      T part[kPanel];
      item.row(1, key).copy(first, kPanel, part);
      PELTON_UNROLL for (int i = 0; i < kPanel; i += kTogether) {
        std::memcpy(panel + panel_index<T>(first + i, key % kPanel, kPanel), part + i, 4);
      }
    }
  }
  for (int key = 0; key < item.keys; key += kTogether) {
    for (int i = 0; i < item.size; i += kLanes) {
      Words bits = Words(item.row(2, key + kTogether - 1).get(i));
      if (kTogether == 2) bits |= Words(item.row(2, key).get(i)) >> 16;
      T* panel = values + int64_t(i / kPanel) * kPanel * item.keys;
      std::memcpy(panel + panel_index<T>(key, i % kPanel, kPanel), &bits, sizeof bits);
    }
  }
}

// Of one row, whose panels of scores lie `stride` apart. Returns the sum of its weights.
template <class X>
float weigh_row(const ItemHead& item, float* scores, int stride, X* weights) {
  const int panels = item.keys / kPanel;
  float* last = scores + (panels - 1) * stride;
  for (int i = 0; i < kPanel; i += kLanes) {
    const Ints key = lane_numbers() + (item.keys - kPanel + i);
    store(last + i, key < item.rows ? load(last + i) : splat(-INFINITY));
  }
  Floats peaks[kPanel / kLanes], total = {};
  for (Floats& peak : peaks) peak = splat(-FLT_MAX);
  for (int at = 0; at < panels * stride; at += stride) {
    PELTON_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      peaks[v] = larger(load(scores + at + v * kLanes), peaks[v]);
    }
  }
  for (const Floats& peak : peaks) peaks[0] = larger(peak, peaks[0]);
  const float peak = largest_of(peaks[0]), scale = item.op.scale;
  for (int at = 0; at < panels * stride; at += stride) {
    PELTON_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      const Floats weight = exponential((load(scores + at + i) - peak) * scale);
      store(weights + at + i, weight);
      total += weight;
    }
  }
  return sum_of(total);
}

template <class X, class T>
void attend_rows(const ItemHead& item, int first, int rows, const T* keys, const T* values,
                 float* scores, X* staged) {
  const auto multiply = [&](const T* panel, int inputs, float* sums) {
    with_constant<kTileRows>(rows, [&](auto constant) {
      const Prefetch nothing{reinterpret_cast<const char*>(panel), 0};
      multiply_tile<constant.value>(staged, panel, inputs, nothing,
                                    reinterpret_cast<float (*)[kPanel]>(sums));
    });
  };
  for (int r = 0; r < rows; ++r) {
    for (int i = 0; i < item.size; i += kPanel) {
      item.row(0, first + r).copy(i, kPanel, staged + i * rows + r * kPanel);
    }
  }
  for (int key = 0; key < item.keys; key += kPanel) {
    multiply(keys + int64_t(key) * item.size, item.size, scores + key * rows);
  }
  float scales[kTileRows];
  for (int r = 0; r < rows; ++r) {
    scales[r] = 1.f / weigh_row(item, scores + r * kPanel, rows * kPanel, staged + r * kPanel);
  }
  for (int column = 0; column < item.size; column += kPanel) {
    alignas(64) float sums[kTileRows * kPanel];
    multiply(values + int64_t(column) * item.keys, item.keys, sums);
    for (int r = 0; r < rows; ++r) {
      const Row out(item.op.out, item.first + first + r, item.head * item.head_size,
                    item.head_size);
      for (int i = 0; i < kPanel; i += kLanes) {
        out.set(column + i, load(sums + r * kPanel + i) * scales[r]);
      }
    }
  }
}

template <class X, class T>
void attend_items(const EncoderAttention& op, Pool& pool) {
  struct Task {
    int first, rows, head, begin, end;
  };
  std::vector<Task> tasks;
  for (int i = 0, first = 0; i < op.items && op.ends[i]; first = op.ends[i++]) {
    const Parts parts(op.ends[i] - first, kItemRows);
    for (int head = 0; head < op.heads; ++head) {
      for (int part = 0; part < parts.parts; ++part) {
        tasks.push_back({first, parts.count, head, parts.begin(part), parts.begin(part + 1)});
      }
    }
  }
  std::vector<std::pair<int, int>> packed(pool.threads(), {-1, -1});  // each thread's item and head
  pool.run(tasks.size(), [&](int task, int thread) {
    const auto [first, rows, head, begin, end] = tasks[task];
    const ItemHead item(op, first, rows, head);
    const size_t of_keys = size_t(item.keys) * item.size;
    const size_t of_tile = size_t(kTileRows) * std::max(item.keys, item.size);
    T* keys = static_cast<T*>(
        pool.scratch(thread, 2 * of_keys * sizeof(T) + of_tile * (sizeof(float) + sizeof(X))));
    T* values = keys + of_keys;
    float* scores = reinterpret_cast<float*>(values + of_keys);
    if (packed[thread] != std::pair(item.first, item.head)) pack_item(item, keys, values);
    packed[thread] = {item.first, item.head};
    const Parts tiles(end - begin, kTileRows);
    for (int tile = 0; tile < tiles.parts; ++tile) {
      attend_rows(item, begin + tiles.begin(tile), tiles.size(tile), keys, values, scores,
                  reinterpret_cast<X*>(scores + of_tile));
    }
  });
}

void encoder_attention(const EncoderAttention& op, int, Pool& pool) {
  op.qkv.type == Type::bfloat16 ? attend_items<Operand, bf16>(op, pool)
                                : attend_items<float, float>(op, pool);
}

}  // namespace
}  // namespace pelton
