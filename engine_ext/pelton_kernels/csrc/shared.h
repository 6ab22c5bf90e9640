// Arguments that are the same on every device.
#pragma once

#include <cmath>
#include <cstdint>

#include "sampling_row.h"

namespace pelton {

constexpr int kPageTokens = 16;

// `Activation` in types.py. Its defaults make silu(gate) * up.
struct Activation {
  float slope = 1, cubic = 0, limit = INFINITY, up_shift = 0;
};

// `Pointwise` in types.py.
enum class Pointwise { kIdentity, kGelu, kGeluTanh, kTanh, kSquaredRelu };

// GELU is x * P(N < x). For x <= 0 that probability is exp(-x * x / 2) times a polynomial in
// 1 / (1 + kGeluSlope * |x|), to within 1e-7 (Abramowitz and Stegun, 26.2.17). Highest power first.
constexpr float kGeluSlope = 0.2316419f;
#define PELTON_GELU_TERMS {0.530702714f, -0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f}

// GELU's form with tanh, since (1 + tanh(x)) / 2 is sigmoid(2x).
#define PELTON_GELU_TANH (Activation{1.59576912f, 0.0713548163f})

// recurrence.py describes the spans, the saves and the memory.
constexpr int kRecentRows = 32;

struct StateSpan {
  int32_t first_row, length, start, base, slot, source, first_save, end_save;
};

struct StateSave {
  int32_t position, state;
};

}  // namespace pelton
