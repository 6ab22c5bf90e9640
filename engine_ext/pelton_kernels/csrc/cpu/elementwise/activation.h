// An MLP's activation: of a gate and an up value, or of one value.
#pragma once

#include "common/vector.h"

namespace pelton {
namespace {

// x times sigmoid(gate).
PELTON_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats decay = exponential(gate < 0 ? gate : -gate);
  return (gate < 0 ? x * decay : x) / (1.f + decay);
}

constexpr Activation kGeluTanh = {1.59576912f, 0.0713548163f};  // (1 + tanh(x)) / 2 is sigmoid(2x)

// A NaN passes through both clamps.
PELTON_INLINE Floats activate(Floats gate, Floats up, const Activation& activation) {
  const Floats limit = splat(activation.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  const Floats x = gate * (activation.slope + activation.cubic * gate * gate);
  return times_sigmoid(gate, x) * (up + activation.up_shift);
}

// x * P(N < x). For x <= 0 that probability is exp(-x * x / 2) times a polynomial in t, to within
// 1e-7 (Abramowitz and Stegun, 26.2.17).
PELTON_INLINE Floats gelu(Floats x) {
  const Floats size = larger(x, -x);
  const Floats t = 1.f / multiply_add(size, splat(0.2316419f), splat(1.f));
  Floats series = {};
  for (float term : {0.530702714f, -0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Floats tail = series * t * exponential(-0.5f * x * x);
  return x * (x < 0 ? tail : 1.f - tail);
}

PELTON_INLINE Floats pointwise(Floats x, Pointwise function) {
  if (function == Pointwise::kGelu) return gelu(x);
  if (function == Pointwise::kGeluTanh) return activate(x, splat(1.f), kGeluTanh);
  if (function == Pointwise::kIdentity) return x;
  if (function == Pointwise::kSquaredRelu) return x < 0 ? Floats{} : x * x;
  const Floats decay = exponential(-2.f * larger(x, -x));
  return (x < 0 ? decay - 1.f : 1.f - decay) / (1.f + decay);
}

}  // namespace
}  // namespace pelton
