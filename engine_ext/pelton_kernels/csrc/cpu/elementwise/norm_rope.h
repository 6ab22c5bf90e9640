// The ops that work on one row at a time. A norm sums its squares lane by lane, then as a tree.
#pragma once

#include "attention/attention.h"

namespace pelton {
namespace {

constexpr int kRowsPerTask = 8;

template <class Body>
void for_each_row(int rows, Pool& pool, const Body& body) {
  const Parts tasks(rows, kRowsPerTask);
  pool.run(tasks.parts, [&](int task, int thread) {
    for (int row = tasks.begin(task); row < tasks.begin(task + 1); ++row) body(row, thread);
  });
}

float inverse_rms(Row x, const Norm& norm) {
  const int size = norm.weight.columns;
  Floats squares = {};
  for (int i = 0; i < size; i += kLanes) squares = multiply_add(x.get(i), x.get(i), squares);
  return norm.gain / std::sqrt(sum_of(squares) / size + norm.eps);
}

void rms_norm(Row x, const Norm& norm, Row out) {
  const Row weight(norm.weight, 0);
  const float scale = inverse_rms(x, norm);
  for (int i = 0; i < norm.weight.columns; i += kLanes) {
    out.set(i, x.get(i) * scale * weight.get(i));
  }
}

void add_normed(const AddRmsNorm& op, Row values, Row pending) {
  const Row weight(op.post_norm.weight, 0);
  const float scale = inverse_rms(pending, op.post_norm);
  const float of_sum = op.scale.data ? Row(op.scale, 0).get(0)[0] : 1.f;
  for (int i = 0; i < op.values.columns; i += kLanes) {
    values.set(i, (values.get(i) + pending.get(i) * scale * weight.get(i)) * of_sum);
  }
}

void copy_rows(const CopyRows& op, int rows, Pool& pool) {
  for_each_row(rows, pool, [&](int row, int) {
    const Row source(op.source, row), out(op.out, row);
    for (int i = 0; i < op.out.columns; i += kLanes) out.set(i, source.get(i) * op.scale);
  });
}

// add_rms_norm: values += pending, or its post-norm, rounded; then out = rms_norm(values).
void add_rms_norm(const AddRmsNorm& op, int rows, Pool& pool) {
  for_each_row(rows, pool, [&](int row, int) {
    const Row values(op.values, row);
    if (op.post_norm.weight.data) {
      add_normed(op, values, Row(op.pending, row));
    } else if (op.pending.data) {
      const Row pending(op.pending, row);
      for (int i = 0; i < op.values.columns; i += kLanes) {
        values.set(i, values.get(i) + pending.get(i));
      }
    }
    if (op.out.data) rms_norm(values, op.norm, Row(op.out, row));
  });
}

void rotate(float* __restrict head, const float* __restrict cos_sin, int size) {
  for (int i = 0; i < size; i += 2) {
    const float a = head[i], b = head[i + 1], cos = cos_sin[i], sin = cos_sin[i + 1];
    head[i] = a * cos - b * sin;
    head[i + 1] = b * cos + a * sin;
  }
}

template <class T>
void store_head(const Cache& cache, int cache_row, int head, bool is_key, const float* values) {
  const int size = cache.head_size, token = cache_row % kPageTokens;
  T* keys = key_page<T>(cache, cache_row / kPageTokens, head);
  for (int i = 0; i < size; i += kLanes) {
    if (is_key) {
      T rounded[kLanes];
      store(rounded, load(values + i));
      constexpr int kTogether = 4 / sizeof(T);
      PELTON_UNROLL for (int j = 0; j < kLanes; j += kTogether) {
        if (i + j == size) break;
        std::memcpy(keys + panel_index<T>(i + j, token, kPageTokens), rounded + j, 4);
      }
    } else {
      store(keys + (kPageTokens + token) * size + i, load(values + i), size - i);
    }
  }
}

// rope_and_cache: bias, head norm and RoPE in float32; q goes to `q`, k and v to the cache.
void rope_and_cache(const RopeAndCache& op, int rows, Pool& pool) {
  const int size = op.cache.head_size, padded = round_up(size, kLanes);
  const int queries = op.q.columns / size, keys = op.key_cos_sin ? op.cache.heads : 0;
  const auto keep = op.qkv.type == Type::bfloat16 ? store_head<bf16> : store_head<float>;
  for_each_row(rows, pool, [&](int row, int thread) {
    float* values = static_cast<float*>(pool.scratch(thread, padded * sizeof(float)));
    const Row work(Matrix{values, Type::float32, 0, padded}, 0);
    for (int head = 0; head < queries + 2 * keys; ++head) {
      const Row projected(op.qkv, row, head * size, size);
      for (int i = 0; i < size; i += kLanes) {
        const Floats bias = op.bias.data ? Row(op.bias, 0, head * size, size).get(i) : Floats{};
        store(values + i, projected.get(i) + bias);
      }
      const bool is_rotated = head < queries + keys;
      const Norm& norm = head < queries ? op.query_norm : is_rotated ? op.key_norm : op.value_norm;
      if (norm.weight.data) rms_norm(work, norm, work);
      if (is_rotated) {
        const float* table = head < queries ? op.query_cos_sin : op.key_cos_sin;
        rotate(values, table + int64_t(op.batch.positions[row]) * size, size);
      }
      if (head < queries) {
        const Row q(op.q, row, head * size, size);
        for (int i = 0; i < size; i += kLanes) q.set(i, load(values + i));
      } else {
        keep(op.cache, op.batch.cache_rows[row], (head - queries) % keys, is_rotated, values);
      }
    }
  });
}

}  // namespace
}  // namespace pelton
