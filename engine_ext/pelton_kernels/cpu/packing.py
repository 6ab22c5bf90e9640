"""Lays out weights for the CPU's GEMMs. `Weights` in arguments.h describes it."""

import mmap
import weakref
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pelton_kernels.weights import Format, Weight

_PANEL = 32
_SLAB_BYTES = 2**30
_IN_WORDS = (Format.INT4_GROUPS, Format.INT8_GROUPS, Format.MXFP4, Format.NVFP4)


class Packer:
    """Packs matrices back to back on huge pages, since a decode step streams through them all."""

    def __init__(self) -> None:
        self._free = memoryview(b"")
        self._taken: list[tuple[weakref.ref[memoryview], memoryview]] = []  # and what was free

    def pack(self, weight: Weight) -> Weight:
        """The values keep their shape, but only a kernel can read them."""
        values = _padded(weight.values, _PANEL // weight.format.codes_per_byte)
        if values.dtype == torch.bfloat16 or weight.format in _IN_WORDS:
            values = values.contiguous().view(torch.int32)  # which keeps neighbours together
        packed = self._allocate(values.nbytes).view(values.dtype)
        packed.view(_panels(values).shape).copy_(_panels(values))
        order = weight.order
        scales = _by_group(weight.scales) if weight.group else _whole_panels(weight.scales)
        return replace(
            weight,
            values=packed.view(weight.values.dtype).as_strided(weight.values.shape, (0, 0)),
            scales=scales,
            bias=_whole_panels(weight.bias),
            row_scales=_whole_panels(weight.row_scales),
            zeros=_by_group(weight.zeros),
            order=order if order is None else pad(order, (0, -order.shape[1] % _PANEL), value=-1),
        )

    def _allocate(self, size: int) -> Tensor:
        """The last matrices give their place back once they are dropped, as an update's are."""
        while self._taken and self._taken[-1][0]() is None:
            self._free = self._taken.pop()[1]
        if len(self._free) < size:
            self._free, self._taken = on_huge_pages(max(size, _SLAB_BYTES)), []
        taken = self._free[:size]
        self._taken.append((weakref.ref(taken), self._free))
        self._free = self._free[size:]
        return torch.frombuffer(taken, dtype=torch.int8)


def on_huge_pages(size: int) -> memoryview:
    """Memory that is taken only as it is written, and is quicker to read through than malloc's."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _padded(matrix: Tensor, columns: int = 1) -> Tensor:
    """To whole panels, and a multiple of so many columns."""
    missing = (0, -matrix.shape[1] % columns, 0, -len(matrix) % _PANEL)
    return pad(matrix, missing) if any(missing) else matrix


def _panels(matrix: Tensor) -> Tensor:
    return matrix.reshape(-1, _PANEL, matrix.shape[1]).transpose(1, 2)


def _by_group(matrix: Tensor | None) -> Tensor | None:
    return None if matrix is None else _panels(_padded(matrix)).contiguous()


def _whole_panels(vector: Tensor | None) -> Tensor | None:
    if vector is None:
        return None
    return pad(vector.float().flatten(), (0, -len(vector) % _PANEL))
