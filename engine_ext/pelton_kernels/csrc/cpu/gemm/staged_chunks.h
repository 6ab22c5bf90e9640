// Rows of x as quantized.h takes them: in chunks, and rounded to integers where the codes are.
#pragma once

#include "gemm/codes.h"

namespace pelton {
namespace {

constexpr int kChunk = 128;  // so many products of a byte and a 16-bit integer fit in 32 bits

// Of one row and chunk: x is its staged values times `step`, and they add up to `sum`.
struct ChunkOfX {
  float step, sum;
};

// One thread's copy of a block's rows. Each chunk is [tiles][pieces][the tile's rows][kPanel].
template <class X>
struct Staged {
  Staged(Pool& pool, int thread, int rows, int inputs, int chunk)
      : rows(rows), inputs(inputs), chunk(chunk) {
    const size_t bytes = sizeof(X) * rows * inputs, chunks = divide_up(inputs, chunk);
    char* memory = static_cast<char*>(pool.scratch(thread, bytes + sizeof *facts * chunks * rows));
    values = reinterpret_cast<X*>(memory);
    facts = reinterpret_cast<ChunkOfX*>(memory + bytes);
  }

  int size(int first) const { return std::min(chunk, inputs - first); }
  X* tile(int first, int row) const { return values + int64_t(first) * rows + row * size(first); }

  int rows, inputs, chunk;
  X* values;
  ChunkOfX* facts;  // [chunks][rows]
};

// Rounds a chunk to integers below 2^15, in place. Those within 2^-7 of the largest lose nothing.
float round_to_integers(float* values, int count) {
  Ints peaks{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints sizes = Ints(load(values + i)) & 0x7fffffff;
    peaks = sizes > peaks ? sizes : peaks;
  }
  const int exponent = std::max(int(largest_of(__builtin_convertvector(peaks >> 23, Floats))), 15);
  if (exponent == 255) return std::fill_n(values, count, 0.f), NAN;
  const auto power = [](int biased) { return Floats((Words{} + uint32_t(biased)) << 23); };
  const Floats rounder = splat(0x1.8p23f);
  for (int i = 0; i < count; i += kLanes) {
    store(values + i, multiply_add(load(values + i), power(268 - exponent), rounder) - rounder);
  }
  return power(exponent - 14)[0];
}

template <Format kFormat, class X>
void stage_row(Row x, const int32_t* order, const Staged<X>& staged, int tile_row, int tile_rows,
               int r) {
  ChunkOfX* facts = staged.facts + tile_row + r;
  for (int first = 0; first < staged.inputs; first += staged.chunk, facts += staged.rows) {
    const int size = staged.size(first);
    alignas(64) float values[kChunk];
    if (order) {
      for (int i = 0; i < size; ++i) values[i] = x.value(order[first + i]);
    } else {
      x.copy(first, size, values);
    }
    const float step = std::is_same_v<X, float> ? 1 : round_to_integers(values, size);
    Floats sum{};
    for (int i = 0; i < size; i += kLanes) sum += load(values + i);
    *facts = {step, sum_of(sum)};
    for (int piece = 0; piece < size; piece += kPanel) {
      X* to = staged.tile(first, tile_row) + piece * tile_rows + r * kPanel;
      _Pragma("GCC unroll 32") for (int i = 0; i < kPanel; ++i) {
        to[i] = X(values[piece + input_at<kFormat>(i)]);
      }
    }
  }
}

}  // namespace
}  // namespace pelton
