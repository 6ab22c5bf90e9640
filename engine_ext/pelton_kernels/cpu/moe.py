"""Mixtures of experts."""

from torch import Tensor

from pelton_kernels.cpu.native import Native, weight_fields
from pelton_kernels.types import Batch, Experts
from pelton_kernels.unfused import Unfused


class CpuMoe(Unfused):
    """A replay skips the rows that pad it, so the kernel needs no batch to tell them apart."""

    _native: Native

    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor:
        weights = map(weight_fields, (experts.router, experts.gate_up, experts.down))
        routing = (experts.count, experts.chosen, experts.renormalizes)
        rest = (extra, experts.activation, x if routed is None else routed, experts.gains)
        mixed: Tensor = self._native("moe", x, *weights, *routing, *rest)
        return mixed
