"""The arguments of a GEMM with LoRA adapters."""

from typing import NamedTuple

from torch import Tensor

RANK_MULTIPLE = 16


class LoraWeights(NamedTuple):
    """Every adapter's two factors for one matrix, each adapter in a LoRA slot of its own.

    A fused matrix has several parts, such as q, k and v, and each part has its own `down`.
    """

    down: Tensor  # [LoRA slots, parts, largest rank, inputs]
    up: Tensor  # [LoRA slots, largest rank, outputs]
    parts: Tensor  # [outputs] int8: the part that each output is of
    # [LoRA slots] int32, multiples of RANK_MULTIPLE. Nothing past a slot's rank is read.
    ranks: Tensor


class RowAdapters(NamedTuple):
    """Row r has the adapter in lora_slots[slots[r]], or none if that is negative. All int32."""

    slots: Tensor
    lora_slots: Tensor
