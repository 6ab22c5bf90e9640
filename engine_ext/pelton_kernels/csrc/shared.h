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

// recurrence.py describes the spans, the saves and the memory.
constexpr int kRecentRows = 32;

struct StateSpan {
  int32_t first_row, length, start, base, slot, source, first_save, end_save;
};

struct StateSave {
  int32_t position, state;
};

}  // namespace pelton
