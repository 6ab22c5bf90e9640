"""Ops that add each row's adapter to a back end's GEMMs. The layers know nothing of it."""

from typing import Any

from torch import Tensor

from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.ops import Ops
from pelton_kernels.types import SILU, Activation, Batch, Heads, Norm, Residual
from pelton_kernels.weights import Weight


class AdaptedOps:
    """All other ops are the back end's own.

    A GEMM that may gain something runs as separate passes, which have the fused bits.
    """

    def __init__(self, ops: Ops, lora_slots: Tensor) -> None:
        """`lora_slots` has the place of each slot's adapter, or -1."""
        self.lora_slots = lora_slots
        self._ops = ops
        self._factors: dict[int, LoraWeights] = {}  # by the identity of a matrix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attach(self, matrix: Weight, factors: LoraWeights) -> None:
        self._factors[id(matrix)] = factors

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        self._rows = RowAdapters(batch.slots, self.lora_slots)
        return self._ops.begin_step(tokens, last_tokens, table, scale, batch)

    def narrow(self, stream: Residual, rows: Tensor, batch: Batch) -> None:
        self._rows = RowAdapters(batch.slots, self.lora_slots)
        self._ops.narrow(stream, rows, batch)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if factors := self._factors.get(id(weight)):
            return self._ops.lora_linear(x, weight, factors, self._rows)
        return self._ops.linear(x, weight)

    def qkv_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        qkv = self.linear(self._ops.add_rms_norm(stream, norm), weight)
        return self._ops.rope_and_cache(qkv, heads, kv, batch)

    def gated_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        gate_up = self.linear(self._ops.add_rms_norm(stream, norm), weight)
        return self._ops.activate(gate_up, activation)

    def residual_gemm(self, stream: Residual, x: Tensor, weight: Weight) -> None:
        stream.pending = self.linear(x, weight)
