"""Brings parameters to the device, in the layout that the ops take."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import overload

import torch
from torch import Tensor

from pelton_engine.model.loading.parameters import (
    ROWS,
    WIDTH_MULTIPLE,
    Pairing,
    Parameter,
    Piece,
    Sharding,
)
from pelton_engine.model.loading.quant.tensor import QuantizedTensor, join_rows, note_dequantized
from pelton_engine.model.loading.source import WeightSource
from pelton_kernels.ops import Ops
from pelton_kernels.weights import Format, Weight

_WHOLE_TILES = Sharding(ROWS, WIDTH_MULTIPLE)


@dataclass(frozen=True, slots=True)
class Loader:
    """Each method takes a key of the source's table."""

    source: WeightSource
    ops: Ops
    device: torch.device
    dtype: torch.dtype
    format: Format = Format.PLAIN  # of every matrix that is stored plain, but a `plain_matrix`
    # A layer's matrix that is stored in one of these is multiplied in FP8, unless it is an expert.
    multiplied_in_fp8: tuple[Format, ...] = ()
    multiplies_all: bool = False  # and so is one outside the layers, unless it is an embedding

    def matrix(self, key: str, bias: Tensor | None = None) -> Weight:
        """It stays quantized as it is stored, unless rows are to be looked up in it."""
        parts = self._parts(key)
        quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
        if len(quantized) == len(parts) and "embedding" not in key:
            fused = join_rows(quantized, partial(_join, self.source.table[key]))
            if fused:
                return self._packed(key, replace(fused.weight(self.dtype), bias=bias))
        if quantized:
            note_dequantized(self.source.notes, self.source.table[key].pieces[0].name)
        return self._packed(key, Weight(self._plain(key, parts), bias=bias))

    def head(self, key: str) -> Weight:
        """A copy of the head, which `key` may name as a tied embedding."""
        return self._packed("head", Weight(self.tensor(key)))

    def plain_matrix(self, key: str) -> Weight:
        """A few rows, which are never quantized, padded with zeros to whole tiles."""
        values, bias = self.tensor(key), self.bias(key)
        height = _WHOLE_TILES.share(len(values))
        bias = None if bias is None else pad_to(bias, _WHOLE_TILES, height)
        return self.ops.pack(Weight(pad_to(values, _WHOLE_TILES, height), bias=bias))

    def bias(self, key: str) -> Tensor | None:
        """Experts' biases follow one another."""
        has_bias = f"{key}_bias" in self.source.table
        return self.tensor(f"{key}_bias").flatten().clone() if has_bias else None

    def floats(self, key: str) -> Tensor:
        """A few values, which stay in float32."""
        return replace(self, dtype=torch.float32).tensor(key).clone()

    def tensor(self, key: str) -> Tensor:
        """Experts' rows follow one another. On a CPU it may be a view of a file."""
        return self._plain(key, self._parts(key))

    def _packed(self, key: str, weight: Weight) -> Weight:
        may_be_fp8 = key[0].isdigit() or (self.multiplies_all and "embedding" not in key)
        if weight.format in self.multiplied_in_fp8 and may_be_fp8 and "experts" not in key:
            weight = weight.multiplied_in_fp8()
        return self.ops.pack(weight.rounded_to(self.format))

    def _plain(self, key: str, parts: list[Tensor | QuantizedTensor]) -> Tensor:
        parameter = self.source.table[key]
        wide = [
            part.dequantized(self.dtype) if isinstance(part, QuantizedTensor) else part
            for part in parts
        ]
        return _join(parameter, wide).flatten(0, parameter.pieces[0].row_axis).contiguous()

    def _parts(self, key: str) -> list[Tensor | QuantizedTensor]:
        return [self._read(piece) for piece in self.source.table[key].pieces]

    def _read(self, piece: Piece) -> Tensor | QuantizedTensor:
        values = self.source.read(piece, self.device).to(self.device)
        if isinstance(values, Tensor):
            values = values.to(self.dtype)
        if piece.gain != 1:
            values = values * piece.gain
        if piece.sharding:
            values = pad_to(
                values, piece.sharding, piece.sharding.share(values.shape[piece.sharding.axis])
            )
        if piece.padded:
            values = pad_to(values, _WHOLE_TILES, _WHOLE_TILES.share(values.shape[ROWS]))
        if not piece.pairing:
            return values
        order = _paired_order(piece.pairing, values.shape[0], self.device)
        if isinstance(values, QuantizedTensor):
            return values.with_rows(lambda rows: rows[order])
        return values[order]


@overload
def pad_to(values: Tensor, sharding: Sharding, length: int) -> Tensor: ...
@overload
def pad_to(values: QuantizedTensor, sharding: Sharding, length: int) -> QuantizedTensor: ...
def pad_to(
    values: Tensor | QuantizedTensor, sharding: Sharding, length: int
) -> Tensor | QuantizedTensor:
    if not (missing := length - values.shape[sharding.axis]):
        return values
    if isinstance(values, QuantizedTensor):
        return values.padded(sharding.axis, missing)
    later_axes = values.dim() - 1 - sharding.axis
    return torch.nn.functional.pad(values, (*[0, 0] * later_axes, 0, missing))


@cache
def _paired_order(pairing: Pairing, rows: int, device: torch.device) -> Tensor:
    """Making it for every layer would take a quarter of the host's time in an update."""
    return torch.tensor(pairing.order(rows), device=device)


def _join(parameter: Parameter, parts: list[Tensor]) -> Tensor:
    first = parameter.pieces[0]
    if len(parts) == 1:
        return parts[0]
    if parameter.alternate:
        axis = first.sharding.axis if first.sharding else first.row_axis
        return torch.stack(parts, axis + 1).flatten(axis, axis + 1)
    return torch.cat(parts, first.row_axis)
