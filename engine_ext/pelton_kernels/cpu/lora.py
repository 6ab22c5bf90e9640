"""Adapters' products."""

from torch import Tensor

from pelton_kernels.cpu.gemm import CpuProjections
from pelton_kernels.lora import LowRank, RowAdapters
from pelton_kernels.types import Activation
from pelton_kernels.weights import Weight


class CpuLowRank(CpuProjections):
    def adapted_linear(
        self, x: Tensor, weight: Weight, factors: LowRank, rows: RowAdapters
    ) -> Tensor:
        product = self.linear(x, weight)
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        self._native("add_low_rank", product, x, *matrices, rows.slots, rows.places)
        return product

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        activated: Tensor = self._native("activate", gate_up, activation)
        return activated
