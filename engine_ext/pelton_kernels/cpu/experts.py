"""Mixtures of experts."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.types import Batch, Experts
from pelton_kernels.unfused import Unfused


class CpuExperts(Unfused):
    """A replay skips the rows that pad it, so the kernel needs no batch to tell them apart."""

    _native: Native

    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, extra: Tensor | None = None
    ) -> Tensor:
        gate_up, down = experts.gate_up, experts.down
        weights = (experts.router.values, gate_up.values, gate_up.scales, down.values, down.scales)
        routing = (experts.count, experts.chosen, experts.renormalizes)
        mixed: Tensor = self._native("mix_experts", x, *weights, *routing, extra)
        return mixed
