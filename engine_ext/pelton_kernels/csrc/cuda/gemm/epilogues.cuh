// The GEMM epilogues. A kernel rounds its sums to bf16, as it would to store them. It then hands
// runs of neighbouring columns to an epilogue, which has these methods:
//
//   row(token)                            safe before the kernel waits for its inputs
//   prefetch(row, column)                 brings what fetch will load closer
//   fetch(row, column, fetched)           starts the loads, so that the kernel can hide them
//   finish(row, column, fetched, values)
#pragma once

#include "common/pointwise.cuh"
#include "common/row_math.cuh"

namespace pelton {

struct StoreEpilogue {
  template <int kCount>
  struct Fetched {};

  bf16* out;
  int width;

  __device__ bf16* row(int token) const { return out + int64_t(token) * width; }

  __device__ void prefetch(bf16*, int) const {}

  template <int kCount>
  __device__ void fetch(bf16*, int, Fetched<kCount>&) const {}

  template <int kCount>
  __device__ void finish(bf16* row, int column, Fetched<kCount>, Pairs<kCount> values) const {
    store(row + column, values);
  }
};

// Wide tiles have no registers to load the residual into, so they leave the sum to L2. Each value
// is added to once, and rounded as `add` rounds it.
struct AddEpilogue : StoreEpilogue {
  template <int kCount>
  using Fetched = std::conditional_t<kCount == 1, Pairs<1>, StoreEpilogue::Fetched<kCount>>;

  using StoreEpilogue::fetch;

  __device__ void fetch(bf16* row, int column, Pairs<1>& residual) const {
    load(residual, row + column);
  }

  __device__ void finish(bf16* row, int column, Pairs<1> residual, Pairs<1> values) const {
    store(row + column, add(residual.pairs[0], values.pairs[0]));
  }

#if PELTON_HOPPER
  __device__ void finish(bf16* row, int column, Fetched<4>, Pack values) const {
    const auto& [a, b, c, d] = values.pairs;
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(row + column),
                 "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
  }
#endif
};

// Fetches the bias for a PointwiseEpilogue.
struct BiasEpilogue : StoreEpilogue {
  template <int kCount>
  using Fetched = Pairs<kCount>;

  const bf16* bias;  // or null

  __device__ void fetch(bf16*, int column, Pairs<1>& fetched) const {
    fetched = {bias ? __ldg(reinterpret_cast<const uint32_t*>(bias + column)) : 0};
  }

  __device__ void fetch(bf16*, int column, Pack& fetched) const {
    fetched = bias ? load_constant(bias + column) : Pack{};
  }
};

template <class Function>
struct PointwiseEpilogue : BiasEpilogue {
  Function function;

  template <int kCount>
  __device__ void finish(bf16* row, int column, Pairs<kCount> fetched, Pairs<kCount> values) const {
    store(row + column, pointwise(values, fetched, function));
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

// For any activation but SiLU, and for experts with a bias, which rounds as `pointwise` does.
struct ActivationEpilogue : GateEpilogue {
  template <int kCount>
  using Fetched = Pairs<kCount>;

  Activation activation;
  const bf16* bias;  // or null

  __host__ __device__ static ActivationEpilogue of(const Output& output, int columns) {
    return {{{output.data, columns / 2}}, output.activation, output.bias};
  }

  template <int kCount>
  __device__ void fetch(bf16*, int column, Pairs<kCount>& fetched) const {
    fetched = {};
    if (bias) load(fetched, bias + column);
  }

  __device__ void finish(bf16* row, int column, Pairs<1> fetched, Pairs<1> values) const {
    row[column / 2] = __float2bfloat16_rn(result(values, fetched, 0));
  }

  __device__ void finish(bf16* row, int column, Pack fetched, Pack values) const {
    const auto at = [&](int i) { return result(values, fetched, i); };
    store(row + column / 2, Pairs<2>{{pack(at(0), at(1)), pack(at(2), at(3))}});
  }

  template <int kCount>
  __device__ float result(Pairs<kCount> values, Pairs<kCount> fetched, int i) const {
    return activated(bias ? add(values.pairs[i], fetched.pairs[i]) : values.pairs[i], activation);
  }
};

// The epilogue for the expert whose weights start at that row.
template <class Epilogue>
__device__ const Epilogue& for_expert(const Epilogue& epilogue, int) {
  return epilogue;
}

__device__ inline ActivationEpilogue for_expert(ActivationEpilogue epilogue, int first_row) {
  if (epilogue.bias) epilogue.bias += first_row;
  return epilogue;
}

struct HeadsEpilogue {
  struct Row {
    int token, position, cache_row;
  };

  template <int kCount>
  struct Fetched {
    float2 cos_sin[kCount];
    Pairs<kCount> learnt;  // the bias, or with head norms their weights
  };

  Heads heads;

  __device__ Row row(int token) const {
    return {token, heads.positions[token], heads.cache_rows[token]};
  }

  __device__ void prefetch(Row row, int column) const {
    constexpr int kLineColumns = 128 / sizeof(float2) * 2;
    const int offset = threadIdx.x % 4 * kLineColumns;  // the lanes of a row take a line each
    if (offset >= heads.kv.head_size) return;
    const float2* cos_sin = HeadColumn(heads, column).cos_sin(heads, row.position);
    prefetch_line(cos_sin + offset / 2);
  }

  template <int kCount>
  __device__ void fetch(Row row, int column, Fetched<kCount>& fetched) const {
    HeadColumn(heads, column).load_cos_sin(heads, row.position, fetched.cos_sin);
    fetched.learnt = {};
    if (heads.bias) load(fetched.learnt, heads.bias + column);
  }

  template <int kCount>
  __device__ void finish(Row row, int column, const Fetched<kCount>& fetched,
                         Pairs<kCount> values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 biased = add_unrounded(values.pairs[i], fetched.learnt.pairs[i]);
      values.pairs[i] = rotate(biased, fetched.cos_sin[i]);
    }
    HeadColumn(heads, column).write(heads, row.token, row.cache_row, values);
  }
};

// For wide tiles, where four lanes hold 128 columns of a row: one head or two.
struct NormedHeadsEpilogue : HeadsEpilogue {
  static constexpr int kRunStride = 32;

  __device__ void fetch(Row row, int column, Fetched<4>& fetched) const {
    const HeadColumn place(heads, column);
    place.load_cos_sin(heads, row.position, fetched.cos_sin);
    fetched.learnt = load_constant(place.norm(heads).weight + place.index);
  }

  // The squares meet in the order of rope_and_cache's tree, whose lanes hold a run each.
  __device__ void finish_heads(Row row, int first_column, int columns,
                               const Fetched<4> (&fetched)[4], const Pack* runs) const {
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
      squares[i / 4] = add_squares(squares[i / 4], unpack(runs[i / 4].pairs[i % 4]));
    float sums[] = {__fadd_rn(squares[0], squares[1]), __fadd_rn(squares[2], squares[3])};
    if (heads.kv.head_size == 128) {
      sums[0] = sums[1] =
          __fadd_rn(__fadd_rn(squares[0], squares[2]), __fadd_rn(squares[1], squares[3]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i / 2] = __fadd_rn(sums[i / 2], __shfl_xor_sync(kAllLanes, sums[i / 2], 2 - i % 2));
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const int column = first_column + run * kRunStride;
      const HeadColumn place(heads, column);
      const float scale = inverse_rms(sums[run / 2], heads.kv.head_size, place.norm(heads));
      Pack values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 plain = add_unrounded(runs[run].pairs[i], 0);
        const float2 normed =
            place.is_value(heads) ? plain : normalize(plain, scale, fetched[run].learnt.pairs[i]);
        values.pairs[i] = rotate(normed, fetched[run].cos_sin[i]);
      }
      if (column < columns) place.write(heads, row.token, row.cache_row, values);
    }
  }
};

// A kernel that calls this itself need not be built once for each epilogue.
#pragma nv_exec_check_disable
template <class Use>
__host__ __device__ void with_epilogue(const Output& output, int columns, Use use) {
  switch (output.kind) {
    case Output::kStore:
      return use(StoreEpilogue{output.data, columns});
    case Output::kAdd:
      return use(AddEpilogue{{output.data, columns}});
    case Output::kGate:
      return use(GateEpilogue{{output.data, columns / 2}});
    case Output::kActivate:
      return use(ActivationEpilogue::of(output, columns));
    case Output::kHeads:
      return use(HeadsEpilogue{output.heads});
    case Output::kPointwise:  // dense_gemm_sm90 takes it before it comes here
      return;
  }
}

}  // namespace pelton
