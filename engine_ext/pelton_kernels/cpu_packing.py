"""Lays out weights for the CPU's matrix products. `Weights` in csrc/cpu/arguments.h reads them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_PANEL = 32
_SLAB_BYTES = 2**30
_QUANTIZED_ROWS = 32 * _PANEL  # at a time, which bounds the float32 copy


class Packer:
    """Packs matrices back to back on huge pages, since a decode step streams through them all."""

    def __init__(self, quantize: bool) -> None:
        self._quantize = quantize
        self._free = memoryview(b"")

    def pack(self, weight: Tensor) -> Tensor:
        """The result has the shape of `weight`, but only a kernel can read its values."""
        outputs, inputs = weight.shape
        if outputs % _PANEL or inputs % _PANEL:
            weight = torch.nn.functional.pad(weight, (0, -inputs % _PANEL, 0, -outputs % _PANEL))
        packed = self._int8_panels(weight) if self._quantize else self._float_panels(weight)
        return packed.as_strided((outputs, inputs), (0, 0))

    def _float_panels(self, weight: Tensor) -> Tensor:
        words = weight.contiguous().view(torch.int32)  # which keeps pairs of bf16 together
        packed = self._allocate(weight.nbytes).view(torch.int32)
        packed.view(-1, words.shape[1], _PANEL).copy_(_panels(words))
        return packed.view(weight.dtype)

    def _int8_panels(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        packed = self._allocate(outputs * (inputs + 4)).view(-1, inputs + 4, _PANEL)
        parts = torch.split(packed, _QUANTIZED_ROWS // _PANEL)
        for rows, panels in zip(torch.split(weight, _QUANTIZED_ROWS), parts, strict=True):
            scales = rows.abs().amax(1, keepdim=True).float() / 127
            steps = rows / scales.clamp(min=torch.finfo(torch.float32).tiny)
            panels[:, :inputs] = _panels(steps.round_().to(torch.int8))
            panels[:, inputs:] = scales.view(torch.int8).view(-1, 4, _PANEL)
        return packed

    def _allocate(self, size: int) -> Tensor:
        if len(self._free) < size:
            self._free = on_huge_pages(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(taken, dtype=torch.int8)


def on_huge_pages(size: int) -> memoryview:
    """Memory that is taken only as it is written, and is quicker to read through than malloc's."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _panels(matrix: Tensor) -> Tensor:
    return matrix.view(-1, _PANEL, matrix.shape[1]).transpose(1, 2)
