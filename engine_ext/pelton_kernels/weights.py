"""A matrix in the format that it is kept in, and the formats that pelton can round one to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
GROUP_MULTIPLE = 32
NVFP4_GROUP = 16
_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_LARGEST_FP8 = 448.0
_FP8_EXPONENTS = (-100, 7)  # of a scale, so that every dequantized weight is a normal bf16
_TILE_K = 128  # inputs that the tensor cores add up before a scale can be applied
_ROWS_AT_ONCE = 1024  # bounds the float32 copy that rounding to int8 makes


class Format(Enum):
    PLAIN = "plain"  # the dtype of the activations

    INT8 = "int8"  # what the CPU rounds a plain matrix to: a float32 scale for each output

    # What checkpoints store. Each output has a scale for each group of its inputs.
    INT4_GROUPS = "4-bit integers"  # unsigned codes; scales in the dtype of the activations
    INT8_GROUPS = "8-bit integers"  # likewise
    FP8_GROUPS = "8-bit floats"  # e4m3; float32 scales. The GPU rounds a plain matrix to this
    MXFP4 = "4-bit floats"  # e2m1, in groups of 32; a scale is a byte e that means 2^(e - 127)
    NVFP4 = "4-bit floats with FP8 scales"  # e2m1, in groups of 16; a scale is an e4m3's byte

    @property
    def codes_per_byte(self) -> int:
        return 2 if self in (Format.INT4_GROUPS, Format.MXFP4, Format.NVFP4) else 1

    @property
    def group_multiple(self) -> int:
        return NVFP4_GROUP if self is Format.NVFP4 else GROUP_MULTIPLE

    @property
    def middle(self) -> int:
        """The zero point of a matrix that stores none."""
        return {Format.INT4_GROUPS: 8, Format.INT8_GROUPS: 128}.get(self, 0)


# The numbers by which the kernels know the formats that have groups.
FORMAT_CODES = {
    Format.INT4_GROUPS: 0,
    Format.INT8_GROUPS: 1,
    Format.FP8_GROUPS: 2,
    Format.MXFP4: 3,
    Format.NVFP4: 4,
}


@dataclass(frozen=True, slots=True)
class Weight:
    """A weight is (its code - its zero point) * its scale * its row's scale, in float32.

    A back end that dequantizes it rounds that once, to the dtype of the activations. Another scales
    each group's sum instead. Once `pack` has laid it out, only that back end can read it.
    """

    values: Tensor  # [outputs, columns]; in groups, uint8, with an even column in the low nibble
    format: Format = Format.PLAIN
    scales: Tensor | None = None  # [outputs], or [outputs, groups]
    bias: Tensor | None = None  # [outputs]
    group: int = 0  # its columns, a `group_multiple`; a row's last group may be short
    zeros: Tensor | None = None  # [outputs, groups] uint8
    # [experts or 1, columns] int32: the input that each column multiplies, or -1 for none. Only
    # a matrix whose groups are not runs of inputs has one.
    order: Tensor | None = None
    quantizes_inputs: bool = False  # to FP8, a row at a time, for the FP8 tensor cores
    row_scales: Tensor | None = None  # [outputs, 1] float32, which only NVFP4 has

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.values.shape
        return outputs, columns * self.format.codes_per_byte

    def tensors(self) -> list[Tensor]:
        held = (self.values, self.scales, self.bias, self.zeros, self.order, self.row_scales)
        return [tensor for tensor in held if tensor is not None]

    def expert(self, index: int, count: int) -> "Weight":
        """One of `count` matrices whose rows follow one another."""
        height = len(self.values) // count
        order = None if self.order is None else self.order[index : index + 1]
        own = self.with_rows(lambda rows: rows[index * height : (index + 1) * height])
        return replace(own, order=order)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Changes everything that has an entry for each output."""
        parts = (self.scales, self.bias, self.zeros, self.row_scales)
        scales, bias, zeros, rows = (None if part is None else change(part) for part in parts)
        values = change(self.values)
        return replace(self, values=values, scales=scales, bias=bias, zeros=zeros, row_scales=rows)

    def gather(self, x: Tensor) -> Tensor:
        """The inputs, as the columns take them."""
        return x if self.order is None else torch.nn.functional.pad(x, (0, 1))[:, self.order[0]]

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values
        if not self.group:
            return (self.values.float() * self.scales.float()[:, None]).to(dtype)
        codes = split_nibbles(self.values) if self.format.codes_per_byte == 2 else self.values
        groups = torch.arange(codes.shape[1], device=codes.device) // self.group
        scales = self.scales.float()
        if self.format is Format.MXFP4:
            numbers, scales = scales.new_tensor(_E2M1)[codes.int()], (scales - 127).exp2()
        elif self.row_scales is not None:
            numbers = scales.new_tensor(_E2M1)[codes.int()]
            scales = self.scales.view(FP8).float() * self.row_scales
        elif self.format is Format.FP8_GROUPS:
            numbers = codes.view(FP8).float()
        else:
            zeros = self.format.middle if self.zeros is None else self.zeros[:, groups]
            numbers = codes.float() - zeros
        return (numbers * scales[:, groups]).to(dtype)

    def rounded_to(self, format: Format) -> "Weight":
        """A matrix that is not plain stays as it is."""
        if format is Format.PLAIN or self.format is not Format.PLAIN:
            return self
        return replace(_ROUNDINGS[format](self.values), bias=self.bias)

    def multiplied_in_fp8(self) -> "Weight":
        """A matrix in another format, or in groups that are too small for it, stays as it is."""
        if self.format is Format.PLAIN:
            values, scales = quantize_rows_to_fp8(self.values)
            codes, group = values.view(torch.uint8), values.shape[1]
            return Weight(codes, Format.FP8_GROUPS, scales, self.bias, group, quantizes_inputs=True)
        is_coarse = self.group % _TILE_K == 0 or self.group >= self.shape[1]
        return replace(self, quantizes_inputs=self.format is Format.FP8_GROUPS and is_coarse)


def split_nibbles(pairs: Tensor) -> Tensor:
    """Each byte along the last axis becomes two, the low half first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def to_fp8(values: Tensor) -> Tensor:
    """Rounds to nearest, and saturates."""
    return values.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(FP8)


def quantize_rows_to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """And a float32 scale for each, [rows, 1], which makes its peak the largest FP8 value."""
    scales = (rows.abs().amax(1, keepdim=True).float() * (1 / _LARGEST_FP8)).clamp(min=1e-30)
    return to_fp8(rows * scales.reciprocal()), scales


def _round_to_fp8(matrix: Tensor) -> Weight:
    """A row is one group. Its scale is a power of two, so that dequantizing to bf16 is exact."""
    peaks = matrix.abs().amax(1, keepdim=True).float()
    exponents = (peaks / _LARGEST_FP8).log2().ceil().clamp(*_FP8_EXPONENTS).int()
    scales = ((exponents + 127) << 23).view(torch.float32)
    codes = to_fp8(matrix / scales.to(matrix.dtype)).view(torch.uint8)
    group = math.ceil(matrix.shape[1] / _TILE_K) * _TILE_K  # the GEMM is quickest with such groups
    return Weight(codes, Format.FP8_GROUPS, scales, group=group)


def _round_to_int8(matrix: Tensor) -> Weight:
    values = torch.empty_like(matrix, dtype=torch.int8)
    scales = matrix.new_empty(len(matrix), dtype=torch.float32)
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scales[rows] = matrix[rows].abs().amax(1).float() / 127
        steps = scales[rows, None].clamp(min=torch.finfo(torch.float32).tiny)
        values[rows] = (matrix[rows] / steps).round_()
    return Weight(values, Format.INT8, scales)


_ROUNDINGS = {Format.FP8_GROUPS: _round_to_fp8, Format.INT8: _round_to_int8}
