"""LoRA."""

from torch import Tensor

from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.reference.gemm import ReferenceGemm
from pelton_kernels.weights import Weight


class ReferenceLora(ReferenceGemm):
    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        product = self.linear(x, weight)
        self.add_lora(product, x, factors, rows)
        return product

    def add_lora(self, product: Tensor, x: Tensor, factors: LoraWeights, rows: RowAdapters) -> None:
        for lora_slot, rank in enumerate(factors.ranks.tolist()):
            own = rows.lora_slots[rows.slots] == lora_slot
            added = product[own].float()
            for part, down in enumerate(factors.down[lora_slot, :, :rank]):
                reduced = (x[own].float() @ down.float().T).to(x.dtype).float()
                columns = factors.parts == part
                added[:, columns] += reduced @ factors.up[lora_slot, :rank, columns].float()
            product[own] = added.to(product.dtype)
