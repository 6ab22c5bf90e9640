"""GEMMs, fused with what comes before and after them wherever a kernel takes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pelton_kernels.cuda import elementwise
from pelton_kernels.cuda.gemm import cublas, quant
from pelton_kernels.cuda.gemm.dense_plans import (
    MAX_PORTABLE_TOKENS,
    WIDE,
    Card,
    DensePlan,
    Gemm,
    fuses_norm,
    plan_dense_gemm,
)
from pelton_kernels.cuda.gemm.tunings import MAX_STREAMED_TOKENS, pages_ahead
from pelton_kernels.cuda.native import Epilogue, empty, kernels, norm_fields
from pelton_kernels.types import SILU, Activation, Batch, Heads, Norm
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Format, Weight


class CudaGemm(elementwise.CudaElementwise, Unfused):
    def __init__(self) -> None:
        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        self.card = Card(multiprocessors, kernels.has_sm90_kernels())
        if not self.card.hopper:
            cublas.forbid_split_sums()

    def pack(self, weight: Weight) -> Weight:
        return quant.lay_out(weight) if weight.group else weight

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        """One kernel agrees with itself by construction. Whether another does has to be tried."""
        if self.card.hopper:  # large steps dequantize a packed matrix, and swap the operands' roles
            weights = [each for each in weights if each.group and not self._always_streams(each)]
            counts = {MAX_STREAMED_TOKENS + 1}
        else:
            counts = {cublas.padded_rows(n) for n in range(MAX_PORTABLE_TOKENS, most_rows + 1)}
        generator = torch.Generator("cuda").manual_seed(0)
        for weight in weights:
            few = empty(MAX_PORTABLE_TOKENS, weight.shape[1]).normal_(generator=generator)
            ours, x = (
                self.linear(few, weight),
                few.repeat(max(counts, default=0) // len(few) + 1, 1),
            )
            for count in counts:
                theirs = self.linear(x[:count], weight)
                if not theirs.equal(ours.repeat(count // len(few) + 1, 1)[:count]):
                    return False
        return True

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        out = empty(len(tokens), table.values.shape[1])
        rows = (batch.positions, batch.slots, batch.cache_rows, batch.block_tables)
        kernels.begin_step(tokens, last_tokens, *rows, table.values, table.scales, scale, out)
        return out

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        return self._linear(x, weight, out, shares_x=False)

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor:
        return self.activate(self.linear(x, weight), activation)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation == SILU:
            return self.silu_mul(gate_up)
        return super().activate(gate_up, activation)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = empty(len(gate_up), gate_up.shape[1] // 2)
        kernels.silu_mul(gate_up, out)
        return out

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        if not elementwise.can_fuse(heads, kv):
            return elementwise.norm_heads(qkv, heads, kv, batch)
        q, destination = _heads_destination(qkv.shape[1], heads, kv, batch)
        kernels.rope_and_cache(qkv, q, *destination)
        return q

    def qkv_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        if not (fused := self._fuse(x, norm, weight)):
            return super().qkv_gemm(x, norm, weight, heads, kv, batch)
        width, plan = weight.values.shape[0], fused[-1]
        # A head's norm needs the whole head, which only the lanes of a wide tile hold.
        wide = isinstance(plan, DensePlan) and plan.tile_outputs >= WIDE
        fits = heads.query_norm is None or (wide and heads.bias is None)
        if not (fits and elementwise.can_fuse(heads, kv)):
            kernels.gemm(*fused, Epilogue.STORE, qkv := empty(x.shape[0], width))
            return self.rope_and_cache(qkv, heads, kv, batch)
        q, destination = _heads_destination(width, heads, kv, batch)
        ahead = pages_ahead(len(q), kv.stride(1) * kv.itemsize, batch.attention_kernels)
        kernels.gemm_heads(*fused, q, *destination, batch.attention_work, batch.block_tables, ahead)
        return q

    def gated_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        if not (fused := self._fuse(x, norm, weight)):
            return super().gated_gemm(x, norm, weight, activation)
        out = empty(x.shape[0], weight.values.shape[0] // 2)
        if activation == SILU:
            kernels.gemm(*fused, Epilogue.GATE, out)
        else:
            kernels.gemm_activated(*fused, activation, out)
        return out

    def residual_gemm(self, x: Tensor, weight: Weight, residual: Tensor) -> Tensor | None:
        if weight.bias is not None or not (operands := self._operands(x, weight)):
            return self.linear(x, weight)
        kernels.gemm(*operands, Epilogue.ADD, residual)
        return None

    def norm_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, out: Tensor | None = None
    ) -> Tensor:
        if not (fused := self._fuse(x, norm, weight)):
            return super().norm_gemm(x, norm, weight, out)
        out = empty(x.shape[0], weight.values.shape[0]) if out is None else out
        kernels.gemm(*fused, Epilogue.STORE, out)
        return out

    def _linear(self, x: Tensor, weight: Weight, out: Tensor | None, shares_x: bool) -> Tensor:
        """`Output` in launchers.h explains `shares_x`."""
        out = empty(x.shape[0], weight.values.shape[0]) if out is None else out
        if not (operands := self._operands(x, weight, shares_x=shares_x)):
            cublas.multiply(quant.gathered(x, weight), quant.dequantized(weight), out)
        elif shares_x:
            kernels.gemm_sharing_x(*operands, out)
        else:
            kernels.gemm(*operands, Epilogue.STORE, out)
        if weight.bias is not None:
            kernels.add_bias(out, weight.bias)
        return out

    def _plan(
        self, x: Tensor, weight: Weight, normed: bool, shares_x: bool = False
    ) -> tuple[int, ...] | None:
        if self._is_streamed(x, weight):
            return quant.plan(self.card, weight, x.shape[0])
        product = Gemm(x.shape[0], *weight.shape, normed, shares_x)
        return plan_dense_gemm(self.card, product)

    def _operands(
        self, x: Tensor, weight: Weight, norm: Norm | None = None, shares_x: bool = False
    ) -> tuple[Any, ...]:
        """The leading arguments of a GEMM kernel; empty if cuBLAS takes this GEMM."""
        if (plan := self._plan(x, weight, norm is not None, shares_x)) is None:
            return ()
        streamed = self._is_streamed(x, weight)
        matrix = (weight.values, weight.scales) if streamed else (quant.dequantized(weight), None)
        return quant.gathered(x, weight), *matrix, *norm_fields(norm), plan

    def _fuse(self, x: Tensor, norm: Norm | None, weight: Weight) -> tuple[Any, ...]:
        """`_operands` for x's norm; empty if the passes must stay separate."""
        if weight.bias is not None or self._plan(x, weight, False) is None:
            return ()
        if self._fuses_norm(x, norm, weight):
            return self._operands(x, weight, norm)
        return self._operands(self.normed(x, norm), weight)

    def _fuses_norm(self, x: Tensor, norm: Norm | None, weight: Weight) -> bool:
        if norm is None or not elementwise.is_narrow(norm) or weight.order is not None:
            return False
        return weight.quantizes_inputs or fuses_norm(self.card, *x.shape)

    def _is_streamed(self, x: Tensor, weight: Weight) -> bool:
        """Whether the kernel reads quantized weights. Else it reads a dequantized copy."""
        is_few = x.shape[0] <= MAX_STREAMED_TOKENS
        return self._always_streams(weight) or (is_few and weight.format is not Format.PLAIN)

    def _always_streams(self, weight: Weight) -> bool:
        return weight.quantizes_inputs or (self.card.hopper and weight.format.codes_per_byte == 2)


def _heads_destination(
    width: int, heads: Heads, kv: Tensor, batch: Batch
) -> tuple[Tensor, tuple[Any, ...]]:
    _, kv_heads, _, _, head_size = kv.shape
    q = empty(batch.positions.shape[0], width // head_size - 2 * kv_heads, head_size)
    cos_sin = (heads.query_cos_sin, heads.key_cos_sin)
    (query_norm, eps, _), (key_norm, *_) = map(norm_fields, (heads.query_norm, heads.key_norm))
    rows = (batch.positions, batch.cache_rows)
    return q, (kv, heads.bias, *cos_sin, *rows, query_norm, key_norm, eps)
