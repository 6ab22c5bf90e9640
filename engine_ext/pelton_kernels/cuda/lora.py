"""Adapters' GEMMs."""

from torch import Tensor

from pelton_kernels.cuda.gemm.launch import CudaGemm
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.weights import Weight


class CudaLora(CudaGemm):
    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        # It is written while the GEMM runs, so it must not take memory that the GEMM frees.
        reduced = empty(len(x), *factors.down.shape[1:3])
        product = self._linear(x, weight, None, shares_x=True)
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        kernels.add_lora(product, x, *matrices, rows.slots, rows.lora_slots, reduced)
        return product
