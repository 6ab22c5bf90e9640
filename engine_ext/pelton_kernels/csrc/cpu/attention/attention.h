// attention: each row attends to the last `window` keys of its sequence up to its own position,
//        and to any later ones up to its last key.
// Sum:   online softmax in float32 over blocks of keys at fixed positions, from the sink if there
//        is one. A key that a query cannot see has weight zero, so neither the chunk nor the other
//        rows change its bits. Pages before the earliest window of a task's rows are not read.
// Tasks: one KV head for up to kRunRows neighbouring rows, of a sequence or of several with the
//        same prefix. Those that have the same pages in a block go through it together.
// Bound: memory bandwidth for decoding, multiply-adds for prompts.
#pragma once

#include "gemm/tile.h"

namespace pelton {
namespace {

constexpr int kKeyBlock = 256;
constexpr int kRunRows = 16;
constexpr int kThreadTasks = 3;
constexpr int kQueryTile = 6;
constexpr int kKeyVectors = kSums >= 4 * kQueryTile ? 4 : 2;

// The page's values follow its keys.
template <class T>
PELTON_INLINE T* key_page(const Cache& cache, int64_t page, int head) {
  return static_cast<T*>(cache.data) +
         (page * cache.heads + head) * 2 * kPageTokens * cache.head_size;
}

// One query head of one row, part of the way through its keys.
struct Query {
  Floats total;  // of the weights, by lane
  float peak;
  int begin, end;  // of the positions that it sees
};

// The positions that any of the queries sees, from the start of a page.
std::pair<int, int> pages_seen(const Query* queries, int count) {
  int begin = queries[0].begin, end = queries[0].end;
  for (int q = 1; q < count; ++q) {
    begin = std::min(begin, queries[q].begin), end = std::max(end, queries[q].end);
  }
  return {begin / kPageTokens * kPageTokens, end};
}

using Scores = float[kKeyBlock];

template <int kQueries, class X, class T>
void score_keys(const X* queries, int stride, const T* const* pages, int keys, int size,
                Scores* scores) {
  for (int first = 0; first < keys; first += kKeyVectors * kLanes) {
    const T* panels[kKeyVectors];
    PELTON_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
      const int key = first + v * kLanes < keys ? first + v * kLanes : first;
      panels[v] = pages[key / kPageTokens] + panel_index<T>(0, key % kPageTokens, kPageTokens);
    }
    Floats sums[kQueries][kKeyVectors] = {};
    for (int i = 0; i < size; i += 2) {
      PELTON_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        __builtin_prefetch(panels[v] + (size + i) * kPageTokens, 0, 2);  // the page's values
      }
      multiply_pair<kPageTokens>(sums, queries + i, stride,
                                 [&](int v) { return panels[v] + i * kPageTokens; });
    }
    PELTON_UNROLL for (int q = 0; q < kQueries; ++q) {
      PELTON_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        store(scores[q] + first + v * kLanes, sums[q][v]);
      }
    }
  }
}

// Turns the scores of the keys from `start` on into weights, and rescales the earlier sums.
void weigh(Query& query, float* scores, int keys, int start, int size, float* sums) {
  const float scale = 1.f / std::sqrt(float(size));
  Floats peaks = splat(query.peak);
  for (int i = 0; i < keys; i += kLanes) {
    const Words place = Words(lane_numbers() + (start + i - query.begin));
    const Floats score =
        place < uint32_t(query.end - query.begin) ? load(scores + i) * scale : splat(-INFINITY);
    store(scores + i, score);
    peaks = larger(score, peaks);
  }
  const float peak = largest_of(peaks);
  const Floats fade = exponential(splat(query.peak - peak));
  Floats total = query.total * fade;
  for (int i = 0; i < keys; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  for (int i = 0; i < size; i += kLanes) store(sums + i, load(sums + i) * fade);
  query.total = total;
  query.peak = peak;
}

// Adds the weighted values to kVectors vectors of each query's sums, from `column` on.
template <int kQueries, int kVectors, class T>
void add_values(const Scores* weights, const T* const* pages, int keys, int size, int column,
                float* totals, int stride) {
  Floats sums[kQueries][kVectors];
  PELTON_UNROLL for (int q = 0; q < kQueries; ++q) {
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[q][v] = load(totals + q * stride + column + v * kLanes);
    }
  }
  for (int key = 0; key < keys; ++key) {
    const T* row = pages[key / kPageTokens] + (kPageTokens + key % kPageTokens) * size + column;
    Floats values[kVectors];
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = kVectors == 1 ? load(row, size - column) : load(row + v * kLanes);
    }
    PELTON_UNROLL for (int q = 0; q < kQueries; ++q) {
      const Floats weight = splat(weights[q][key]);
      PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[q][v] = multiply_add(values[v], weight, sums[q][v]);
      }
    }
  }
  PELTON_UNROLL for (int q = 0; q < kQueries; ++q) {
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(totals + q * stride + column + v * kLanes, sums[q][v]);
    }
  }
}

// Takes a tile of queries through the block of keys that begins at `start`.
template <int kQueries, class X, class T>
__attribute__((noinline)) void attend_block(Query* queries, const X* inputs, float* sums,
                                            const T* const* pages, int start, int size) {
  const int stride = round_up(size, kLanes);
  const auto [begin, end] = pages_seen(queries, kQueries);
  const int skipped = std::max(begin - start, 0);
  const int keys = std::min(end - start, kKeyBlock) - skipped;
  if (keys <= 0) return;
  pages += skipped / kPageTokens;
  alignas(64) Scores scores[kQueries];
  score_keys<kQueries>(inputs, stride, pages, keys, size, scores);
  for (int q = 0; q < kQueries; ++q) {
    weigh(queries[q], scores[q], keys, start + skipped, size, sums + q * stride);
  }
  int column = 0;
  for (; column + kKeyVectors * kLanes <= size; column += kKeyVectors * kLanes) {
    add_values<kQueries, kKeyVectors>(scores, pages, keys, size, column, sums, stride);
  }
  for (; column < size; column += kLanes) {
    add_values<kQueries, 1>(scores, pages, keys, size, column, sums, stride);
  }
}

const int32_t* table_of(const Batch& batch, int row) {
  return batch.block_tables + batch.slots[row] * batch.table_stride;
}

// Whether a row can take the block that begins at `start` from the pages of the row before it.
bool follows(const Attention& op, int row, int start) {
  const Batch& batch = op.batch;
  if (batch.slots[row] == batch.slots[row - 1]) return true;
  const auto [earlier, later] = std::minmax(batch.positions[row - 1], batch.positions[row]);
  if (earlier < start + kKeyBlock || later - op.window >= start) return false;
  const int32_t* pages = table_of(batch, row) + start / kPageTokens;
  return std::equal(pages, pages + kKeyBlock / kPageTokens,
                    table_of(batch, row - 1) + start / kPageTokens);
}

template <class X, class T>
void attend(const Attention& op, int first, int rows, int head, Pool& pool, int thread) {
  const int size = op.cache.head_size, stride = round_up(size, kLanes);
  const int group = op.q.columns / size / op.cache.heads, count = rows * group;
  const auto row_of = [&](const Matrix& matrix, int query) {
    return Row(matrix, first + query / group, (head * group + query % group) * size, size);
  };
  const size_t bytes = count * (sizeof(Query) + stride * (sizeof(float) + sizeof(X)));
  Query* queries = static_cast<Query*>(pool.scratch(thread, bytes));
  float* sums = reinterpret_cast<float*>(queries + count);
  X* inputs = reinterpret_cast<X*>(sums + count * stride);

  std::memset(sums, 0, count * stride * sizeof(float));
  for (int q = 0; q < count; ++q) {
    const int row = first + q / group, begin = op.batch.positions[row] + 1 - op.window;
    // The peak starts finite, so that a block in which the query sees nothing changes nothing.
    queries[q] = {Floats{}, -FLT_MAX, std::max(begin, 0), op.last_keys[row] + 1};
    if (op.sinks.data) {
      queries[q].peak = Row(op.sinks, 0).get(head * group + q % group)[0];
      queries[q].total[0] = 1;
    }
    row_of(op.q, q).copy(0, stride, inputs + q * stride);
  }

  const auto [first_key, end_key] = pages_seen(queries, count);
  for (int start = first_key / kKeyBlock * kKeyBlock; start < end_key; start += kKeyBlock) {
    for (int row = 0, next = 1; row < rows; row = next++) {
      while (next < rows && follows(op, first + next, start)) ++next;
      const auto [begin, end] = pages_seen(queries + row * group, (next - row) * group);
      const int32_t* table = table_of(op.batch, first + row);
      const T* pages[kKeyBlock / kPageTokens];
      const int stop = std::min(end, start + kKeyBlock);
      for (int key = std::max(begin, start); key < stop; key += kPageTokens) {
        pages[(key - start) / kPageTokens] = key_page<T>(op.cache, table[key / kPageTokens], head);
      }
      for (int q = row * group; q < next * group; q += kQueryTile) {
        with_constant<kQueryTile>(std::min(kQueryTile, next * group - q), [&](auto constant) {
          attend_block<constant.value>(queries + q, inputs + q * stride, sums + q * stride, pages,
                                       start, size);
        });
      }
    }
  }

  for (int q = 0; q < count; ++q) {
    const Row out = row_of(op.out, q);
    const float scale = 1.f / sum_of(queries[q].total);
    for (int i = 0; i < size; i += kLanes) out.set(i, load(sums + q * stride + i) * scale);
  }
}

void attention(const Attention& op, int rows, Pool& pool) {
  // Sequences join in runs only as far as that leaves each thread a few tasks.
  const int most_joined =
      std::min(rows * op.cache.heads / (kThreadTasks * pool.threads()), kRunRows);
  std::vector<int> starts(rows > 0, 0);
  for (int row = 1; row < rows; ++row) {
    const int most = op.batch.slots[row] == op.batch.slots[row - 1] ? kRunRows : most_joined;
    if (row - starts.back() >= most || !follows(op, row, 0)) starts.push_back(row);
  }
  const int runs = int(starts.size());
  starts.push_back(rows);
  const auto run = op.q.type == Type::bfloat16 ? attend<Operand, bf16> : attend<float, float>;
  pool.run(runs * op.cache.heads, [&](int task, int thread) {
    const int first = starts[task % runs];
    run(op, first, starts[task % runs + 1] - first, task / runs, pool, thread);
  });
}

}  // namespace
}  // namespace pelton
