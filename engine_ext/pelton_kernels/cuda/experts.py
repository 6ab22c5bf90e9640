"""Mixtures of experts."""

from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.types import Batch, Experts
from pelton_kernels.unfused import Unfused


class CudaExperts(Unfused):
    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, extra: Tensor | None = None
    ) -> Tensor:
        raise KernelError("the GPU kernels take no experts; this model runs with --device cpu")
