"""The gated delta rule, one span and one position at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from pelton_kernels.deltanet import RECENT_ROWS, DeltaRule, States, StateWork


class ReferenceDeltaNet:
    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        sizes = rule.sizes
        inputs, gates = x.split_with_sizes([sizes.channels, sizes.values], dim=1)
        out = x.new_zeros(len(x), sizes.value_heads, sizes.value_size)
        for first, length, start, base, slot, source, *saved in work.spans.tolist():
            if not length:
                break
            rows = slice(first, first + length)
            span = _Span(rule, states, slot, source, base, work.saves[slice(*saved)].tolist())
            out[rows] = span.run(start, inputs[rows], rates[rows].float())
        heads = out.float()
        scales = (heads.square().mean(-1, keepdim=True) + rule.norm.eps).rsqrt()
        return ((heads * scales * rule.norm.weight).flatten(1) * silu(gates.float())).to(x.dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        return (x.float() * (gates[:, :1] if per_row else gates).float().sigmoid()).to(x.dtype)


class _Span:
    def __init__(
        self,
        rule: DeltaRule,
        states: States,
        slot: int,
        source: int,
        base: int,
        saves: list[list[int]],
    ) -> None:
        self._rule, self._states, self._slot, self._saves = rule, states, slot, saves
        self._position = base
        self._matrix, self._history = (
            kept[source].clone() if source >= 0 else torch.zeros_like(kept[0])
            for kept in (states.matrices, states.history)
        )

    def run(self, start: int, inputs: Tensor, rates: Tensor) -> Tensor:
        recent = self._states.recent_inputs[self._slot], self._states.recent_updates[self._slot]
        self._save()
        while self._position < start:
            self._apply(*(each[self._position % RECENT_ROWS] for each in recent))
        results = []
        for row, own_rates in zip(inputs, rates, strict=True):
            q, update = self._update(row, own_rates)
            for each, value in zip(recent, (row, update), strict=True):
                each[self._position % RECENT_ROWS, : len(value)] = value
            self._apply(row, update)
            results.append((self._matrix * q[:, :, None]).sum(1))
        return torch.stack(results)

    def _update(self, row: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        """The row's q, and what it does to the state."""
        rule, sizes = self._rule, self._rule.sizes
        window = torch.cat([self._history, row[None]]).float()
        mixed = silu((window * rule.filters[:, 0].T).sum(0))
        q, k, v = mixed.split_with_sizes([sizes.keys, sizes.keys, sizes.values])
        q, k = (each.view(sizes.key_heads, -1) for each in (q, k))
        q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        strength, step = rates[: 2 * sizes.value_heads].view(2, -1)
        decay = (-rule.decay_logs.exp() * softplus(step + rule.step_bias)).exp()
        recalled = (self._matrix * self._of_value_heads(k)[:, :, None]).sum(1) * decay[:, None]
        correction = (v.view_as(recalled) - recalled) * strength.sigmoid()[:, None]
        update = torch.cat([k.flatten(), correction.flatten(), decay])
        return self._of_value_heads(q) / sizes.key_size**0.5, update

    def _apply(self, row: Tensor, update: Tensor) -> None:
        sizes = self._rule.sizes
        widths = [sizes.keys, sizes.values, sizes.value_heads]
        k, correction, decay = update[: sum(widths)].split_with_sizes(widths)
        outer = self._of_value_heads(k)[:, :, None] * correction.view(sizes.value_heads, 1, -1)
        self._matrix = self._matrix * decay[:, None, None] + outer
        self._history = torch.cat([self._history, row[None]])[1:]
        self._position += 1
        self._save()

    def _save(self) -> None:
        for position, state in self._saves:
            if position == self._position:
                self._states.matrices[state] = self._matrix
                self._states.history[state] = self._history

    def _of_value_heads(self, keys: Tensor) -> Tensor:
        sizes = self._rule.sizes
        group = sizes.value_heads // sizes.key_heads
        return keys.reshape(sizes.key_heads, -1).repeat_interleave(group, 0)
