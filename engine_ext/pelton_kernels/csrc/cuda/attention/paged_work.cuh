// What tile_attention needs to know of a KV pool, and of the queries that attend to it.
#pragma once

#include "attention/attention_units.cuh"
#include "common/tma.cuh"

namespace pelton::tiled {

template <int kHead, class Stored>
struct PagedWork {
  using Element = Stored;
  static constexpr int kHeadSize = kHead;

  Attention attention;

  CUtensorMap map() const { return line_map(attention.kv); }
  __host__ __device__ int heads() const { return attention.kv.heads; }
  __device__ float scale() const { return score_scale(kHeadSize); }
  __device__ KeyLayout layout() const { return pool_layout(kHeadSize); }
  __device__ const Element* lines() const { return static_cast<Element*>(attention.kv.data); }

  // The nearest page in sight stands in for one that is not, which may have been released.
  __device__ PagePlace find_page(const Unit& unit, int index) const {
    const int* table = attention.tables.pages + int64_t(unit.slot) * attention.tables.width;
    index = min(index, unit.last_key / kPageTokens);
    const int page = table[unit.first_key ? max(index, unit.first_key / kPageTokens) : index];
    return {(int64_t(page) * heads() + unit.head) * 2 * kPageTokens, 0};
  }

  // Of a pair's head in q and in the output. `row_of` gives a token's row.
  template <class RowOf>
  __device__ int64_t head_offset(const Unit& unit, unsigned pair, RowOf row_of) const {
    const unsigned token = pair / attention.group;
    const int kv_row = row_of(token) * heads() + unit.head;
    return (int64_t(kv_row) * attention.group + (pair - token * attention.group)) * kHeadSize;
  }
};

}  // namespace pelton::tiled
