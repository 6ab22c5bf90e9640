"""Within a page, keys lie transposed, so only this back end can read the pool that it writes."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.reference.attention import ReferenceAttention, last_keys, window_ends
from pelton_kernels.types import Batch


class CpuAttention(ReferenceAttention):
    """The kernel divides its own work, so it needs no plan either."""

    _native: Native

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows = (window_ends(batch), *batch.tensors[1:])
        return self._native.tensor("attention", q, kv, rows, last_keys(batch), window, sinks)
