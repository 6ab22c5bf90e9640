"""A matrix in the format that it is kept in, and the formats that pelton can round one to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST_FP8 = 448.0
_FP8_EXPONENTS = (-100, 7)  # of a scale: what the kernels' widening can apply
_ROWS_AT_ONCE = 1024  # bounds the float32 copy that rounding to int8 makes


class Format(Enum):
    PLAIN = "plain"  # the dtype of the activations
    FP8 = "fp8"  # e4m3, and a bf16 power of two for each output, so that widening is exact
    INT8 = "int8"  # and a float32 for each output


@dataclass(frozen=True, slots=True)
class Weight:
    """Once `pack` has laid it out, only that back end can read it."""

    values: Tensor  # [outputs, inputs]
    format: Format = Format.PLAIN
    scales: Tensor | None = None  # [outputs]
    bias: Tensor | None = None  # [outputs]

    def widened(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values
        return (self.values.float() * self.scales.float()[:, None]).to(dtype)

    def rounded_to(self, format: Format) -> "Weight":
        if format is self.format:
            return self
        values, scales = _ROUNDINGS[format](self.values)
        return replace(self, values=values, format=format, scales=scales)


def to_fp8(values: Tensor) -> Tensor:
    """Rounds to nearest, and saturates."""
    return values.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(FP8)


def _round_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    peaks = matrix.abs().amax(1).float()
    exponents = (peaks / _LARGEST_FP8).log2().ceil().clamp(*_FP8_EXPONENTS).int()
    scales = ((exponents + 127) << 23).view(torch.float32).to(torch.bfloat16)
    return to_fp8(matrix / scales[:, None]), scales


def _round_to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(matrix, dtype=torch.int8)
    scales = matrix.new_empty(len(matrix), dtype=torch.float32)
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scales[rows] = matrix[rows].abs().amax(1).float() / 127
        steps = scales[rows, None].clamp(min=torch.finfo(torch.float32).tiny)
        values[rows] = (matrix[rows] / steps).round_()
    return values, scales


_ROUNDINGS: dict[Format, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    Format.FP8: _round_to_fp8,
    Format.INT8: _round_to_int8,
}
