"""Adapters' products."""

from torch import Tensor

from pelton_kernels.cuda.gemm.launch import CudaProjections
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.lora import LowRank, RowAdapters
from pelton_kernels.weights import Weight


class CudaLowRank(CudaProjections):
    def adapted_linear(
        self, x: Tensor, weight: Weight, factors: LowRank, rows: RowAdapters
    ) -> Tensor:
        # It is written while the product runs, so it must not take memory that the product frees.
        reduced = empty(len(x), *factors.down.shape[1:3])
        product = self._linear(x, weight, None, shares_x=True)
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        kernels.add_low_rank(product, x, *matrices, rows.slots, rows.places, reduced)
        return product
