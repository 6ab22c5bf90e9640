"""Which 4-bit matrix a step reads after which, so that a GEMM can prefetch the next one's."""

import weakref

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pelton_kernels.weights import Weight


class ReadingOrder:
    """A model packs its matrices in the order of its layers. A wrong guess only wastes a fetch."""

    def __init__(self) -> None:
        # A graph holds the next matrix's address, so that lives as long as the one before it.
        self._next = WeakTensorKeyDictionary()
        self._last: weakref.ref[Tensor] | None = None

    def append(self, weight: Weight) -> None:
        """A matrix in any other format, such as a router, breaks the chain."""
        if weight.format.codes_per_byte != 2:
            self._last = None
            return
        if self._last and (last := self._last()) is not None:
            self._next[last] = weight.values
        self._last = weakref.ref(weight.values)

    def after(self, weight: Weight) -> Tensor | None:
        if weight.format.codes_per_byte != 2:
            return None
        values: Tensor | None = self._next.get(weight.values)  # type: ignore[no-untyped-call]
        return values
