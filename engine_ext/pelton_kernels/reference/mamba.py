"""Mamba-2."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from pelton_kernels.mamba import MambaRule
from pelton_kernels.recurrence import States, StateWork
from pelton_kernels.reference.recurrence import scan


class ReferenceMamba:
    def mamba2(self, x: Tensor, rule: MambaRule, states: States, work: StateWork) -> Tensor:
        sizes = rule.sizes
        inputs, gates, steps = x.tensor_split([sizes.channels, sizes.channels + sizes.values], 1)
        out = x.new_zeros(len(x), sizes.values)
        scan(_Rule(rule), inputs, steps[:, : sizes.heads], states, work, out)
        gated = out.float() * silu(gates.float())
        if rule.norm:
            groups = gated.view(len(x), sizes.groups, -1)
            scales = (groups.square().mean(-1, keepdim=True) + rule.norm.eps).rsqrt()
            gated = (groups * scales).flatten(1) * rule.norm.weight
        return gated.to(x.dtype)


class _Rule:
    def __init__(self, rule: MambaRule) -> None:
        self._rule, self._sizes = rule, rule.sizes

    def update(self, matrices: Tensor, window: Tensor, rates: Tensor) -> Tensor:
        mixed, bias = (window * self._rule.filters[:, 0].T).sum(0), self._rule.filter_bias
        return torch.cat([silu(mixed if bias is None else mixed + bias).to(rates.dtype), rates])

    def applied(self, matrices: Tensor, update: Tensor) -> Tensor:
        x, b, _, steps = self._by_head(update)
        steps = softplus(steps + self._rule.step_bias)[:, None, None]
        decay = (-self._rule.decay_logs.exp()[:, None, None] * steps).exp()
        return matrices * decay + b * x[:, None] * steps

    def read(self, matrices: Tensor, update: Tensor) -> Tensor:
        x, _, c, _ = self._by_head(update)
        return ((matrices * c).sum(1) + self._rule.skips[:, None] * x).flatten()

    def _by_head(self, update: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x as rows, B and C as columns, and dt."""
        sizes = self._sizes
        widths = [sizes.values, sizes.keys, sizes.keys, sizes.heads]
        x, b, c, steps = update[: sum(widths)].float().split_with_sizes(widths)
        b, c = (
            each.view(sizes.groups, -1, 1).repeat_interleave(sizes.heads // sizes.groups, 0)
            for each in (b, c)
        )
        return x.view(sizes.heads, -1), b, c, steps
