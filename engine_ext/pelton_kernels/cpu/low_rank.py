"""Adapters' products."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.low_rank import LowRank, RowAdapters
from pelton_kernels.types import Activation


class CpuLowRank:
    _native: Native

    def add_low_rank(self, product: Tensor, x: Tensor, factors: LowRank, rows: RowAdapters) -> None:
        matrices = (factors.down, factors.up, factors.parts, factors.ranks)
        self._native("add_low_rank", product, x, *matrices, rows.slots, rows.places)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        activated: Tensor = self._native("activate", gate_up, activation)
        return activated
