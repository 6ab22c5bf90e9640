"""What adapters add to a matrix's GEMM."""

from dataclasses import dataclass

from torch import Tensor

RANK_MULTIPLE = 16


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """Every adapter's two factors for one matrix, each adapter in a place of its own.

    A fused matrix has several parts, such as q, k and v, and each part has its own `down`.
    """

    down: Tensor  # [places, parts, largest rank, inputs]
    up: Tensor  # [places, largest rank, outputs]
    parts: Tensor  # [outputs] int8: the part that each output is of
    # [places] int32, multiples of RANK_MULTIPLE. Nothing past a place's rank is read.
    ranks: Tensor


@dataclass(frozen=True, slots=True)
class RowAdapters:
    """Row r has the adapter at places[slots[r]], or none if that is negative. Both are int32."""

    slots: Tensor
    lora_slots: Tensor
