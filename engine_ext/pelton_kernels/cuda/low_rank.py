"""Adapters' products."""

from torch import Tensor

from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.low_rank import LowRank, RowAdapters


class CudaLowRank:
    def add_low_rank(self, product: Tensor, x: Tensor, factors: LowRank, rows: RowAdapters) -> None:
        reduced = empty(len(x), *factors.down.shape[1:3])
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        kernels.add_low_rank(product, x, *matrices, rows.slots, rows.places, reduced)
