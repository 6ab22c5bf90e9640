"""Lays out weights for the CPU's matrix products. `Weights` in csrc/cpu/arguments.h reads them."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from pelton_kernels.weights import Weight

_PANEL = 32
_SLAB_BYTES = 2**30


class Packer:
    """Packs matrices back to back on huge pages, since a decode step streams through them all."""

    def __init__(self) -> None:
        self._free = memoryview(b"")
        self._taken: list[tuple[weakref.ref[memoryview], memoryview]] = []  # and what was free

    def pack(self, weight: Weight) -> Weight:
        """The values keep their shape, but only a kernel can read them."""
        values = weight.values
        outputs, inputs = values.shape
        if outputs % _PANEL or inputs % _PANEL:
            values = torch.nn.functional.pad(values, (0, -inputs % _PANEL, 0, -outputs % _PANEL))
        if values.dtype == torch.bfloat16:
            values = values.contiguous().view(torch.int32)  # which keeps its pairs together
        packed = self._allocate(values.nbytes).view(values.dtype)
        panels = values.reshape(-1, _PANEL, values.shape[1]).transpose(1, 2)
        packed.view(panels.shape).copy_(panels)
        return Weight(
            packed.view(weight.values.dtype).as_strided((outputs, inputs), (0, 0)),
            weight.format,
            _whole_panels(weight.scales),
            _whole_panels(weight.bias),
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


def _whole_panels(vector: Tensor | None) -> Tensor | None:
    if vector is None:
        return None
    return torch.nn.functional.pad(vector.float(), (0, -len(vector) % _PANEL))
