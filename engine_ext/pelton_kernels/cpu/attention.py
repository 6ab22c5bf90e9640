"""Within a page, keys lie transposed, so only this back end can read the pool that it writes."""

from torch import Tensor

from pelton_kernels.cpu.native import Native, batch_tensors
from pelton_kernels.reference.attention import ReferenceAttention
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
        attended: Tensor = self._native("attention", q, kv, batch_tensors(batch), window, sinks)
        return attended
