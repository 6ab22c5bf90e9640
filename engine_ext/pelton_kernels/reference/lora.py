"""Adapters' products."""

from torch import Tensor

from pelton_kernels.lora import LowRank, RowAdapters
from pelton_kernels.reference.gemm import ReferenceProjections
from pelton_kernels.weights import Weight


class ReferenceLowRank(ReferenceProjections):
    def adapted_linear(
        self, x: Tensor, weight: Weight, factors: LowRank, rows: RowAdapters
    ) -> Tensor:
        product = self.linear(x, weight)
        self.add_low_rank(product, x, factors, rows)
        return product

    def add_low_rank(self, product: Tensor, x: Tensor, factors: LowRank, rows: RowAdapters) -> None:
        for place, rank in enumerate(factors.ranks.tolist()):
            own = rows.places[rows.slots] == place
            added = product[own].float()
            for part, down in enumerate(factors.down[place, :, :rank]):
                reduced = (x[own].float() @ down.float().T).to(x.dtype).float()
                columns = factors.parts == part
                added[:, columns] += reduced @ factors.up[place, :rank, columns].float()
            product[own] = added.to(product.dtype)
