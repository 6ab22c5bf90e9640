"""What adapters add to a matrix's GEMM."""

from typing import NamedTuple

from torch import Tensor

RANK_MULTIPLE = 16


class LoraWeights(NamedTuple):
    """Every adapter's two factors for one matrix, each adapter in a place of its own.

    A fused matrix has several parts, such as q, k and v, and each part has its own `down`.
    """

    down: Tensor  # [places, parts, largest rank, inputs]
    up: Tensor  # [places, largest rank, outputs]
    parts: Tensor  # [outputs] int8: the part that each output is of
    # [places] int32, multiples of RANK_MULTIPLE. Nothing past a place's rank is read.
    ranks: Tensor


class RowAdapters(NamedTuple):
    """Row r has the adapter at places[slots[r]], or none if that is negative. Both are int32."""

    slots: Tensor
    lora_slots: Tensor
