"""The gated delta rule."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from pelton_kernels.deltanet import DeltaRule
from pelton_kernels.recurrence import States, StateWork
from pelton_kernels.reference.recurrence import scan


class ReferenceDeltaNet:
    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        sizes = rule.sizes
        inputs, gates = x.split_with_sizes([sizes.channels, sizes.values], dim=1)
        out = x.new_zeros(len(x), sizes.value_heads, sizes.value_size)
        heads = scan(_Rule(rule), inputs, rates.float(), states, work, out).float()
        scales = (heads.square().mean(-1, keepdim=True) + rule.norm.eps).rsqrt()
        return ((heads * scales * rule.norm.weight).flatten(1) * silu(gates.float())).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        return (x.float() * (gates[:, :1] if per_row else gates).float().sigmoid()).to(x.dtype)


class _Rule:
    """An update is k, the correction, the decay, and last q."""

    def __init__(self, rule: DeltaRule) -> None:
        self._rule, self._sizes = rule, rule.sizes

    def update(self, matrices: Tensor, window: Tensor, rates: Tensor) -> Tensor:
        rule, sizes = self._rule, self._sizes
        mixed = silu((window * rule.filters[:, 0].T).sum(0))
        q, k, v = mixed.split_with_sizes([sizes.keys, sizes.keys, sizes.values])
        q, k = (each.view(sizes.key_heads, -1) for each in (q, k))
        q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        strength, step = rates[: 2 * sizes.value_heads].view(2, -1)
        decay = (-rule.decay_logs.exp() * softplus(step + rule.step_bias)).exp()
        recalled = (matrices * self._columns(k)).sum(1) * decay[:, None]
        correction = (v.view_as(recalled) - recalled) * strength.sigmoid()[:, None]
        return torch.cat([k.flatten(), correction.flatten(), decay, q.flatten()])

    def applied(self, matrices: Tensor, update: Tensor) -> Tensor:
        sizes = self._sizes
        widths = [sizes.keys, sizes.values, sizes.value_heads]
        k, correction, decay = update[: sum(widths)].split_with_sizes(widths)
        outer = self._columns(k) * correction.view(sizes.value_heads, 1, -1)
        return matrices * decay[:, None, None] + outer

    def read(self, matrices: Tensor, update: Tensor) -> Tensor:
        q = self._columns(update[-self._sizes.keys :]) / self._sizes.key_size**0.5
        return torch.sum(matrices * q, 1)

    def _columns(self, keys: Tensor) -> Tensor:
        """One for each value head."""
        sizes = self._sizes
        group = sizes.value_heads // sizes.key_heads
        return keys.reshape(sizes.key_heads, -1, 1).repeat_interleave(group, 0)
