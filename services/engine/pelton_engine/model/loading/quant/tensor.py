"""A quantized matrix on its way from a checkpoint to the ops. No step changes a weight's value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pelton_engine.model.loading.parameters import WIDTH_MULTIPLE
from pelton_kernels.weights import GROUP_MULTIPLE, Format, Weight, join_nibbles, split_nibbles

INTEGERS = frozenset((Format.INT4_GROUPS, Format.INT8_GROUPS))
_FIXED_GROUPS = (Format.MXFP4, Format.NVFP4)
_DEQUANTIZED = (
    "a quantized embedding, or a fused matrix whose parts have no format in common, is dequantized "
    "and takes more memory; the first is"
)

Join = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True, slots=True)
class QuantizedTensor:
    """Like a `Weight`, but with its columns as they are stored, and experts along a first axis."""

    format: Format
    values: Tensor
    scales: Tensor
    group: int
    zeros: Tensor | None = None
    column_groups: Tensor | None = None  # [..., columns] int64, unless groups are runs of `group`
    row_scales: Tensor | None = None  # [..., rows, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * self.format.codes_per_byte)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        optional = (self.zeros, self.row_scales)
        zeros, rows = (None if part is None else change(part) for part in optional)
        values, scales = change(self.values), change(self.scales)
        return replace(self, values=values, scales=scales, zeros=zeros, row_scales=rows)

    def to(self, device: torch.device) -> "QuantizedTensor":
        groups = None if self.column_groups is None else self.column_groups.to(device)
        return replace(self.with_rows(lambda part: part.to(device)), column_groups=groups)

    def __mul__(self, power_of_two: float) -> "QuantizedTensor":
        if self.row_scales is not None:
            return replace(self, row_scales=self.row_scales * power_of_two)
        if self.format is Format.MXFP4:
            exponents = self.scales.int() + round(math.log2(power_of_two))
            return replace(self, scales=exponents.clamp(0, 254).byte())
        return replace(self, scales=self.scales.float() * power_of_two)

    def scattered(self, column_groups: Tensor | None) -> "QuantizedTensor":
        """With each column in the group that this names."""
        if column_groups is None or (groups := column_groups.long()).equal(self._groups()):
            return self
        if groups.min() < 0 or groups.max() >= self.scales.shape[-1]:
            raise ValueError(f"its g_idx names groups outside 0 to {self.scales.shape[-1] - 1}")
        return replace(self, column_groups=groups)

    def narrow(self, axis: int, start: int, length: int) -> "QuantizedTensor":
        if axis < self.values.dim() - 1:
            return self.with_rows(lambda part: part.narrow(axis, start, length))
        pair = self.format.codes_per_byte
        values = self.values[..., start // pair : (start + length) // pair]
        groups = self._groups()[..., start : start + length]
        return replace(self, values=values, column_groups=groups)

    def padded(self, axis: int, missing: int) -> "QuantizedTensor":
        """New rows are zero. New columns are only finite, which will do as their inputs are 0."""
        if axis < self.values.dim() - 1:
            return self.with_rows(lambda part: pad(part, (0, 0, 0, missing)))
        groups = self._groups()
        last = groups[..., -1:] if self.shape[-1] else groups.new_zeros(*groups.shape[:-1], 1)
        return replace(
            self,
            values=pad(self.values, (0, missing // self.format.codes_per_byte)),
            column_groups=torch.cat([groups, last.expand(*last.shape[:-1], missing)], -1),
        )

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """With its columns in place. An expert at a time bounds the float32 copies."""
        weight, rows = self.weight(dtype), self.shape[-2]
        count = len(weight.values) // rows
        wide = torch.zeros(count, rows, self.shape[-1] + 1, dtype=dtype, device=self.values.device)
        for index, matrix in enumerate(wide):
            expert = weight.expert(index, count)
            places = slice(-1) if expert.order is None else expert.order[0]
            matrix[:, places] = expert.dequantized(dtype)
        return wide[..., :-1].reshape(self.shape)

    def weight(self, dtype: torch.dtype) -> Weight:
        """Its groups become runs of columns, and experts' rows follow one another."""
        runs, order = self._in_runs()
        flat = runs.with_rows(lambda part: part.flatten(0, -2).contiguous())
        scales, zeros = flat.scales, flat.zeros
        if scales.is_floating_point():
            scales = scales.to(dtype if self.format in INTEGERS else torch.float32)
        return Weight(
            flat.values, self.format, scales, None, flat.group, zeros, order, False, flat.row_scales
        )

    def _groups(self) -> Tensor:
        if self.column_groups is not None:
            return self.column_groups
        columns = torch.arange(self.shape[-1], device=self.values.device)
        return (columns // self.group).expand(*self.shape[:-2], -1)

    def _codes(self) -> Tensor:
        return split_nibbles(self.values) if self.format.codes_per_byte == 2 else self.values

    def _regrouped(self, size: int, sources: Tensor) -> "QuantizedTensor":
        """Each run of `size` columns takes the scale and zero point of a group in `sources`."""
        scales = _columns_at(self.scales, sources)
        zeros = None if self.zeros is None else _columns_at(self.zeros, sources)
        return QuantizedTensor(self.format, self.values, scales, size, zeros, None, self.row_scales)

    def _in_runs(self) -> tuple["QuantizedTensor", Tensor | None]:
        if (groups := self.column_groups) is None:
            return self, None
        changes = (groups.diff() != 0).nonzero()[:, -1] + 1
        size = math.gcd(*torch.unique(changes).tolist()) or whole_row(self.shape[-1])
        if size % self.format.group_multiple == 0:
            size = self.group if self.format in _FIXED_GROUPS else size
            return self._regrouped(size, groups[..., ::size]), None
        return self._sorted(groups)

    def _sorted(self, groups: Tensor) -> tuple["QuantizedTensor", Tensor]:
        """A rank may have only part of each group, which is then padded to whole runs."""
        counts = groups.new_zeros(*groups.shape[:-1], self.scales.shape[-1])
        counts.scatter_add_(-1, groups, torch.ones_like(groups))
        size = self.format.group_multiple if (counts[..., :-1] % self.group).any() else self.group
        runs = -(-counts // size)
        gaps = (runs * size - counts).cumsum(-1) - (runs * size - counts)  # before each group
        ordered, columns = groups.sort(stable=True)
        places = torch.arange(groups.shape[-1], device=groups.device) + gaps.gather(-1, ordered)
        width = -(-(int(places.max()) + 1) // WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        order = groups.new_full((*groups.shape[:-1], width), -1).scatter_(-1, places, columns)
        codes = _columns_at(self._codes(), order.clamp(min=0))
        values = join_nibbles(codes) if self.format.codes_per_byte == 2 else codes
        sources = groups.gather(-1, order[..., ::size].clamp(min=0))
        return replace(self._regrouped(size, sources), values=values), order.view(-1, width).int()


def whole_row(columns: int) -> int:
    """The size of a group that covers it."""
    return -(-columns // GROUP_MULTIPLE) * GROUP_MULTIPLE


def note_dequantized(notes: list[str], name: str) -> None:
    """Only for the first."""
    if not any(note.startswith(_DEQUANTIZED) for note in notes):
        notes.append(f"{_DEQUANTIZED} {name}")


def join_rows(parts: Sequence[QuantizedTensor], join: Join) -> QuantizedTensor | None:
    """The parts of a fused matrix. None if they do not take their inputs in one order."""
    if not (alike := _made_alike(parts)):
        return None
    groups = alike[0].column_groups
    if groups is not None and not all(part._groups().equal(groups) for part in alike):
        return None
    return _joined(alike, join, groups)


def stack_experts(experts: Sequence[QuantizedTensor]) -> QuantizedTensor | None:
    if not (alike := _made_alike(experts)):
        return None
    in_runs = alike[0].column_groups is None
    groups = None if in_runs else torch.stack([expert._groups() for expert in alike])
    return _joined(alike, torch.stack, groups)


def _made_alike(parts: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    """In the narrowest format and the longest groups that hold them all. Empty if none does."""
    formats = {part.format for part in parts}
    if len(formats) > 1:
        if formats != INTEGERS:
            return []
        parts = [
            replace(part, format=Format.INT8_GROUPS, values=part._codes(), zeros=_zeros(part))
            for part in parts
        ]
    if any(part.zeros is not None for part in parts):
        parts = [replace(part, zeros=_zeros(part)) for part in parts]
    sizes = {part.group for part in parts}
    if any(part.column_groups is not None for part in parts):
        return [replace(part, column_groups=part._groups()) for part in parts] * (len(sizes) == 1)
    if len(sizes) == 1:
        return list(parts)
    size = math.gcd(*(size for size in sizes if size < parts[0].shape[-1])) or min(sizes)
    return [part._regrouped(size, part._groups()[..., ::size]) for part in parts]


def _joined(
    parts: Sequence[QuantizedTensor], join: Join, column_groups: Tensor | None
) -> QuantizedTensor:
    zeros = [part.zeros for part in parts if part.zeros is not None]
    row_scales = [part.row_scales for part in parts if part.row_scales is not None]
    return replace(
        parts[0],
        values=join([part.values for part in parts]),
        scales=join([part.scales for part in parts]),
        zeros=join(zeros) if zeros else None,
        column_groups=column_groups,
        row_scales=join(row_scales) if row_scales else None,
    )


def _zeros(quantized: QuantizedTensor) -> Tensor:
    if quantized.zeros is not None:
        return quantized.zeros
    return torch.full_like(quantized.scales, quantized.format.middle, dtype=torch.uint8)


def _columns_at(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.gather(-1, columns.unsqueeze(-2).expand(*rows.shape[:-1], -1))
