// Ops that squash a row's values one by one.
#pragma once

#include "elementwise/activation.h"
#include "elementwise/norm_rope.h"

namespace pelton {
namespace {

// gate_ple: out = activate(gate, rms_norm(projected) + looked_up).
void gate_ple(const GatePle& op, int rows, Pool& pool) {
  for_each_row(rows, pool, [&](int row, int) {
    const Row gate(op.gate, row), projected(op.projected, row), looked_up(op.looked_up, row);
    const Row weight(op.norm.weight, 0), out(op.out, row);
    const float scale = inverse_rms(projected, op.norm);
    for (int i = 0; i < op.out.columns; i += kLanes) {
      const Floats up = projected.get(i) * scale * weight.get(i) + looked_up.get(i);
      out.set(i, activate(gate.get(i), up, op.activation));
    }
  });
}

// cap_logits: logits = cap * tanh(logits / cap), in place.
void cap_logits(const CapLogits& op, int rows, Pool& pool) {
  pool.run(rows, [&](int row, int) {
    const Row logits(op.logits, row);
    for (int i = 0; i < op.logits.columns; i += kLanes) {
      const Floats x = logits.get(i) * (2.f / op.cap), decay = exponential(x < 0 ? x : -x);
      const Floats size = op.cap * (1.f - decay) / (1.f + decay);
      logits.set(i, x < 0 ? -size : size);
    }
  });
}

}  // namespace
}  // namespace pelton
