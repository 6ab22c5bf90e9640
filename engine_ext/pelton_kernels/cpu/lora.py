"""Adapters' GEMMs."""

from torch import Tensor

from pelton_kernels.cpu.gemm import CpuGemm
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.types import Activation
from pelton_kernels.weights import Weight


class CpuLora(CpuGemm):
    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        product = self.linear(x, weight)
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        self._native("add_lora", product, x, *matrices, rows.slots, rows.lora_slots)
        return product

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        activated: Tensor = self._native("activate", gate_up, activation)
        return activated
