// What a projection kernel does with its sums. It rounds them to bf16, as a plain matrix product
// would, and hands runs of neighbouring columns to one of these:
//
//   row(token)                            safe before the kernel waits for its inputs
//   fetch(row, column, fetched)           starts the loads, so that the kernel can hide them
//   finish(row, column, fetched, values)
#pragma once

#include "row_math.cuh"

namespace pelton {

struct StoreEpilogue {
  template <int kCount>
  struct Fetched {};

  bf16* out;
  int width;

  __device__ bf16* row(int token) const { return out + int64_t(token) * width; }

  template <int kCount>
  __device__ void fetch(bf16*, int, Fetched<kCount>&) const {}

  template <int kCount>
  __device__ void finish(bf16* row, int column, Fetched<kCount>, Pairs<kCount> values) const {
    store(row + column, values);
  }
};

struct AddEpilogue : StoreEpilogue {
  template <int kCount>
  using Fetched = Pairs<kCount>;

  template <int kCount>
  __device__ void fetch(bf16* row, int column, Pairs<kCount>& residual) const {
    load(residual, row + column);
  }

  template <int kCount>
  __device__ void finish(bf16* row, int column, Pairs<kCount> residual,
                         Pairs<kCount> values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.pairs[i] = add(residual.pairs[i], values.pairs[i]);
    store(row + column, values);
  }
};

struct GateEpilogue : StoreEpilogue {
  __device__ void finish(bf16* row, int column, Fetched<1>, Pairs<1> values) const {
    row[column / 2] = __float2bfloat16_rn(gated(values.pairs[0]));
  }

  __device__ void finish(bf16* row, int column, Fetched<4>, Pack values) const {
    const auto& [a, b, c, d] = values.pairs;
    store(row + column / 2, Pairs<2>{{pack(gated(a), gated(b)), pack(gated(c), gated(d))}});
  }
};

struct HeadsEpilogue {
  struct Row {
    int token, position, cache_row;
  };

  template <int kCount>
  struct Fetched {
    float2 turns[kCount];
    Pairs<kCount> bias;
  };

  Heads heads;

  __device__ Row row(int token) const {
    return {token, heads.positions[token], heads.cache_rows[token]};
  }

  template <int kCount>
  __device__ void fetch(Row row, int column, Fetched<kCount>& fetched) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      fetched.turns[i] = HeadColumn(heads, column).turn(heads, row.position, i);
    }
    fetched.bias = {};
    if (heads.bias) load(fetched.bias, heads.bias + column);
  }

  template <int kCount>
  __device__ void finish(Row row, int column, const Fetched<kCount>& fetched,
                         Pairs<kCount> values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 biased = add_unrounded(values.pairs[i], fetched.bias.pairs[i]);
      values.pairs[i] = rotate(biased, fetched.turns[i]);
    }
    HeadColumn(heads, column).write(heads, row.token, row.cache_row, values);
  }
};

template <class Use>
void with_epilogue(const Output& output, int columns, Use use) {
  switch (output.kind) {
    case Output::kStore:
      return use(StoreEpilogue{output.data, columns});
    case Output::kAdd:
      return use(AddEpilogue{{output.data, columns}});
    case Output::kGate:
      return use(GateEpilogue{{output.data, columns / 2}});
    case Output::kHeads:
      return use(HeadsEpilogue{output.heads});
  }
}

}  // namespace pelton
