"""The gated delta rule, and the gates that come with it."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.deltanet import DeltaRule, States, StateWork


class CpuDeltaNet:
    _native: Native

    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        weights = [rule.filters, rule.decay_logs, rule.step_bias, rule.norm.weight]
        out: Tensor = self._native(
            "gated_delta_rule", x, rates, weights, rule.norm.eps, states, work
        )
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        out: Tensor = self._native("sigmoid_gate", x, gates, per_row)
        return out
