"""A layer's matrix, with its LoRA adapters and its all-reduce.

Each method takes a fused kernel where it can, and else separate passes with the same bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pelton_engine.model.layers.stream import PostNorm, Stream
from pelton_engine.model.ranks import Ranks
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.ops import Ops
from pelton_kernels.types import Activation, Batch, Heads, Norm, Pointwise
from pelton_kernels.weights import Weight


class Lora(NamedTuple):
    weights: LoraWeights
    lora_slots: Tensor  # of each running sequence's adapter, by its slot; -1 is none


@dataclass(slots=True)
class Linear:
    ops: Ops
    ranks: Ranks
    weight: Weight
    lora: Lora | None = None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.lora:
            return self.ops.linear(x, self.weight)
        rows = RowAdapters(batch.slots, self.lora.lora_slots)
        return self.ops.lora_linear(x, self.weight, self.lora.weights, rows)

    def qkv(
        self, stream: Stream, norm: Norm | None, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Stores the keys and values of the stream's norm, and returns its queries."""
        if self.lora:
            return self.ops.rope_and_cache(self(stream.normed(norm), batch), heads, kv, batch)
        return self.ops.qkv_gemm(*stream.operand(norm), self.weight, heads, kv, batch)

    def of_norm(self, stream: Stream, norm: Norm | None) -> Tensor:
        if self.lora:
            return self(stream.normed(norm), stream.batch)
        return self.ops.norm_gemm(*stream.operand(norm), self.weight)

    def activated(
        self, stream: Stream, norm: Norm | None, activation: Activation | Pointwise
    ) -> Tensor:
        ops = self.ops
        if isinstance(activation, Pointwise):
            if self.lora:
                return ops.pointwise(self.of_norm(stream, norm), activation)
            x, norm = stream.operand(norm)
            return ops.pointwise_gemm(x, self.weight, activation, norm)
        if self.lora:
            return ops.activate(self.of_norm(stream, norm), activation)
        return ops.gated_gemm(*stream.operand(norm), self.weight, activation)

    def add_to(self, stream: Stream, x: Tensor, post_norm: PostNorm | None = None) -> None:
        """Row-parallel: each rank has a share of x's columns, and their results are summed."""
        if self.lora or post_norm or self.ranks.size > 1:
            stream.add(self.ranks.all_reduce(self(x, stream.batch)), post_norm)
        else:
            stream.add(self.ops.residual_gemm(x, self.weight, stream.values))
