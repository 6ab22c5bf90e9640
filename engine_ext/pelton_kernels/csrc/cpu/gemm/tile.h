// The inner step of every GEMM: a tile of rows, broadcast, times vectors of packed outputs.
// Each lane sums one output over the inputs in order, so the tile's shape never changes its bits.
#pragma once

#include "common/vector.h"

namespace pelton {
namespace {

// Where an input of an output lies in a panel that is `width` outputs wide.
template <class W>
constexpr int panel_index(int input, int output, int width) {
  if (std::is_same_v<W, bf16>) return (input & ~1) * width + 2 * output + (input & 1);
  return input * width + output;
}

// A vector of outputs at the first (0) or second (1) input of a pair.
template <int kWidth, class W>
PELTON_INLINE Floats load_input(const W* pair, int which) {
  if constexpr (std::is_same_v<W, bf16>) {
    return load_alternate(pair, which);
  } else {
    return load(pair + which * kWidth);
  }
}

// Adds two inputs to the sums. Row r's are at x + r * stride, and vector v's at weights(v).
template <int kWidth, int kRows, int kVectors, class X, class Locate>
PELTON_INLINE void multiply_pair(Floats (&sums)[kRows][kVectors], const X* x, int stride,
                                 Locate weights) {
#if defined(PELTON_BF16)
  if constexpr (std::is_same_v<X, bf16>) {
    Words pairs[kVectors];
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      // An int8 is exact in bf16.
      const auto* pair = weights(v);
      pairs[v] =
          std::is_same_v<decltype(pair), const bf16*>
              ? read<Words>(pair)
              : Words(load_input<kWidth>(pair, 0)) >> 16 | Words(load_input<kWidth>(pair, 1));
    }
    PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words inputs = Words{} + read<uint32_t>(x + r * stride);
      PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = dot_pairs(pairs[v], inputs, sums[r][v]);
      }
    }
    return;
  }
#endif
  PELTON_UNROLL for (int which = 0; which < 2; ++which) {
    Floats outputs[kVectors];
    PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
      outputs[v] = load_input<kWidth>(weights(v), which);
    }
    PELTON_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(x[r * stride + which]);
      PELTON_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add(outputs[v], input, sums[r][v]);
      }
    }
  }
}

// Calls body with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
PELTON_INLINE void with_constant(int count, const Body& body) {
  if (count == kMost) return body(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// Cuts `count` items into the fewest parts of at most `most`, as equal as can be.
struct Parts {
  Parts(int count, int most) : count(count), parts(divide_up(count, most)) {}
  int begin(int part) const { return int(int64_t(part) * count / parts); }
  int size(int part) const { return begin(part + 1) - begin(part); }

  int count, parts;
};

}  // namespace
}  // namespace pelton
