"""The tables that turn and scale q and k by their position."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pelton_engine.model.spec import Attention, QueryGrowth, RampScaling, Rope


def frequencies(rope: Rope, context: int) -> Tensor:
    """Radians per position for each pair of a head's values, in float32 as in training."""
    exponents = torch.arange(0, rope.size, 2, dtype=torch.float32) / rope.size
    base: Tensor = 1.0 / rope.theta**exponents
    for scaling in reversed(rope.scalings):
        if isinstance(scaling, RampScaling):
            rotations = scaling.original_context * base / (2 * math.pi)
            kept = (rotations - scaling.fewest_rotations) / (
                scaling.most_rotations - scaling.fewest_rotations
            )
            return torch.lerp(base / scaling.factor, base, kept.clamp(0, 1))
        if context > scaling.beyond:
            return base / torch.tensor(scaling.divisors)
    return base


def query_gain(attention: Attention) -> float:
    """The ops divide scores by the root of the head size, so any other scale is put on q."""
    return 1.0 if attention.scale is None else attention.scale * math.sqrt(attention.head_size)


class CosSinCache:
    """Cosine and sine as [positions, head size / 2, 2], made once for all layers that agree.

    If short texts have a table of their own, its rows follow those of the whole context. Spare
    lines come last, and each step writes those of its images' tokens there.
    """

    def __init__(self, context: int, device: torch.device, spare_lines: int = 0) -> None:
        self.spare_lines = spare_lines
        self._context = context
        self._device = device
        self._tables: dict[object, Tensor] = {}

    def of_keys(self, attention: Attention) -> Tensor:
        return self._table(attention.head_size, attention.rope, 1.0, None)

    def of_queries(self, attention: Attention) -> Tensor:
        """A norm over the heads can take their gain, which saves a table."""
        gain = 1.0 if attention.head_norms else query_gain(attention)
        return self._table(attention.head_size, attention.rope, gain, attention.query_growth)

    def short_rows(self, rope: Rope | None) -> int:
        return rope.short_tokens(self._context) if rope else 0

    def first_spare_line(self, attention: Attention) -> int:
        return self._context + self.short_rows(attention.rope)

    def turner(
        self, attentions: Sequence[Attention], axes: Sequence[int]
    ) -> Callable[[Tensor], None]:
        """It fills spare lines from positions as [lines, axes]. Each pair turns with one axis."""
        tables = {*map(self.of_keys, attentions), *map(self.of_queries, attentions)}
        first, count = self.first_spare_line(attentions[0]), attentions[0].head_size // 2
        pairs = torch.arange(count, device=self._device)
        of_pairs = pairs.new_tensor([*axes, *[0] * count][:count])

        def turn(positions: Tensor) -> None:
            for table in tables:
                table[first : first + len(positions)] = table[positions[:, of_pairs], pairs]

        return turn

    def _table(
        self, head_size: int, rope: Rope | None, gain: float, growth: QueryGrowth | None
    ) -> Tensor:
        if (key := (head_size, rope, gain, growth)) in self._tables:
            return self._tables[key]
        short = self.short_rows(rope)
        parts = [self._rows(length, *key) for length in (self._context, short) if length]
        if self.spare_lines:
            parts.append(parts[0].new_zeros(self.spare_lines, *parts[0].shape[1:]))
        return self._tables.setdefault(key, torch.cat(parts) if parts[1:] else parts[0])

    def _rows(
        self,
        length: int,
        head_size: int,
        rope: Rope | None,
        gain: float,
        growth: QueryGrowth | None,
    ) -> Tensor:
        speeds, lengths = torch.zeros(head_size // 2), torch.full((1, head_size // 2), gain)
        if rope:
            speeds[: rope.size // 2] = frequencies(rope, length)
            lengths[:, : rope.size // 2] *= rope.gain
        lengths = lengths.to(self._device)
        steps = torch.arange(length, device=self._device)
        if growth:
            periods = range(length // growth.period + 1)
            grown = lengths.new_tensor([1 + growth.rate * math.log1p(n) for n in periods])
            lengths = lengths * grown[steps // growth.period, None]
        angles = steps[:, None].float() * speeds.to(self._device)
        # Not cos and sin: on a CPU they go to MKL, whose first threaded call can be coarse.
        return torch.view_as_real(torch.polar(lengths, angles))
