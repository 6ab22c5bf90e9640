// An MLP's activation, of a gate and an up value.
#pragma once

#include "common/vector.h"

namespace pelton {
namespace {

// A NaN passes through both clamps.
PELTON_INLINE Floats activate(Floats gate, Floats up, const Activation& activation) {
  const Floats limit = splat(activation.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  const Floats x = gate * (activation.slope + activation.cubic * gate * gate);
  const Floats decay = exponential(x < 0 ? x : -x);
  return (x < 0 ? gate * decay : gate) / (1.f + decay) * (up + activation.up_shift);
}

}  // namespace
}  // namespace pelton
