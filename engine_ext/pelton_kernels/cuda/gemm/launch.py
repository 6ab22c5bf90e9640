"""GEMMs, fused with what comes before and after them wherever a kernel takes them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pelton_kernels.cuda.elementwise import CudaElementwise, empty_queries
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
from pelton_kernels.cuda.gemm.operands import Epilogue, Operands, Output, gated_output
from pelton_kernels.cuda.gemm.reading_order import ReadingOrder
from pelton_kernels.cuda.gemm.tunings import MAX_STREAMED_TOKENS, pages_ahead
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.types import SILU, Activation, Batch, Heads, Norm, Pointwise
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Weight

_WIDEST_FUSED_HEAD = 128
# Hopper's GEMMs take other tiles for each of these, and a dequantized copy for the last.
_TRIED_ROWS = (1, 64, MAX_STREAMED_TOKENS + 1)


class CudaGemm(CudaElementwise, Unfused):
    def __init__(self, card: Card) -> None:
        self.card = card
        self._order = ReadingOrder()

    def pack(self, weight: Weight) -> Weight:
        packed = quant.lay_out(weight) if weight.group else weight
        self._order.append(packed)
        return packed

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        """Multiplies the same rows in batches that take other kernels or tiles, and compares."""
        if self.card.hopper:
            counts = {min(count, most_rows) for count in _TRIED_ROWS}
        else:
            counts = {1, *map(cublas.padded_rows, range(MAX_PORTABLE_TOKENS, most_rows + 1))}
        for weight in weights:
            x = empty(MAX_PORTABLE_TOKENS, weight.shape[1])
            x.normal_(generator=torch.Generator(x.device).manual_seed(0))
            expected = self.linear(x, weight)
            for count in counts:
                rows = torch.arange(count, device=x.device) % len(x)
                if not self.linear(x[rows], weight).equal(expected[rows]):
                    return False
        return True

    def begin_step(
        self, tokens: Tensor, pending: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        out = empty(tokens.shape[0], table.values.shape[1])
        embedding = (None, quant.fields(table)) if table.group else (table.values, None)
        kernels.begin_step(tokens, pending, batch.tensors, embedding, scale, out)
        return out

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        return self._linear(x, weight, out, shares_x=False)

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor:
        return self.activate(self.linear(x, weight), activation)

    def pointwise_gemm(
        self, x: Tensor, weight: Weight, function: Pointwise, norm: Norm | None = None
    ) -> Tensor:
        if not norm or not (operands := self._fuse(x, norm, weight)):
            return self._linear(self.normed(x, norm), weight, None, False, function)
        return operands.pointwise(x.new_empty(x.shape[0], weight.values.shape[0]), function)

    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        # It is written while the GEMM runs, so it must not take memory that the GEMM frees.
        reduced = x.new_empty(x.shape[0], *factors.down.shape[1:3])
        product = self._linear(x, weight, None, shares_x=True)
        kernels.add_lora((product, x, *factors, *rows, reduced))
        return product

    def norm_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, out: Tensor | None = None
    ) -> Tensor:
        if not (operands := self._fuse(x, norm, weight)):
            return super().norm_gemm(x, norm, weight, out)
        return _stored(operands, out)

    def qkv_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        if not (operands := self._fuse(x, norm, weight)):
            return super().qkv_gemm(x, norm, weight, heads, kv, batch)
        if not _writes_heads(operands.plan, heads, kv):
            return self.rope_and_cache(_stored(operands), heads, kv, batch)
        q = empty_queries(x, weight.values.shape[0], heads, kv)
        ahead = pages_ahead(x.shape[0], kv.stride(1) * kv.itemsize, batch.attention_kernels)
        destination = (q, kv, heads, batch.positions, batch.cache_rows)
        prefetch = (batch.attention_work, batch.block_tables, ahead)
        operands.multiply(Output(Epilogue.HEADS, None, heads=(destination, prefetch)))
        return q

    def gated_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        unbiased = weight if weight.bias is None else replace(weight, bias=None)
        if not (operands := self._fuse(x, norm, unbiased)):
            return super().gated_gemm(x, norm, weight, activation)
        out = x.new_empty(x.shape[0], weight.values.shape[0] // 2)
        operands.multiply(gated_output(out, activation, weight.bias))
        return out

    def residual_gemm(self, x: Tensor, weight: Weight, residual: Tensor) -> Tensor | None:
        if not (operands := self._fuse(x, None, weight)):
            return self.linear(x, weight)
        operands.multiply(Output(Epilogue.ADD, residual))
        return None

    def _linear(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor | None,
        shares_x: bool,
        function: Pointwise = Pointwise.IDENTITY,
    ) -> Tensor:
        """`Output` in launchers.h explains `shares_x`."""
        out = x.new_empty(x.shape[0], weight.values.shape[0]) if out is None else out
        plan, x = self._plan(x, weight, False, shares_x), quant.gathered(x, weight)
        is_plain = weight.bias is None and function is Pointwise.IDENTITY
        if isinstance(plan, DensePlan) and not is_plain:
            output = Output(Epilogue.POINTWISE, out, shares_x, bias=weight.bias, function=function)
            Operands(x, weight, None, plan).multiply(output)
            return out
        if plan is None:
            cublas.multiply(x, quant.dequantized(weight), out)
            if weight.row_scales is not None:
                out *= weight.row_scales.T
        else:
            operands = Operands(x, weight, None, plan, self._order.after(weight))
            operands.multiply(Output(Epilogue.STORE, out, shares_x))
        if not is_plain:
            kernels.pointwise(out, weight.bias, function)
        return out

    def _fuse(self, x: Tensor, norm: Norm | None, weight: Weight) -> Operands | None:
        """None if the GEMM can have no epilogue. Else x is normed, by the GEMM or before it."""
        normed = self._fuses_norm(x, norm, weight)
        if weight.bias is not None or (plan := self._plan(x, weight, normed)) is None:
            return None
        if not normed:
            x, norm = quant.gathered(self.normed(x, norm), weight), None
        return Operands(x, weight, norm, plan, self._order.after(weight))

    def _fuses_norm(self, x: Tensor, norm: Norm | None, weight: Weight) -> bool:
        if not norm or weight.order is not None:
            return False
        return weight.quantizes_inputs or (_is_bf16(norm) and fuses_norm(self.card, *x.shape))

    def _plan(
        self, x: Tensor, weight: Weight, normed: bool, shares_x: bool = False
    ) -> tuple[int, ...] | None:
        """None leaves the GEMM to cuBLAS."""
        if weight.group and self._is_streamed(x, weight):
            return quant.plan(self.card, weight, x.shape[0])
        return plan_dense_gemm(self.card, Gemm(x.shape[0], *weight.shape, normed, shares_x))

    def _is_streamed(self, x: Tensor, weight: Weight) -> bool:
        """Whether the kernel reads the quantized weights. Else it reads a dequantized copy."""
        if x.shape[0] <= MAX_STREAMED_TOKENS or weight.quantizes_inputs:
            return True
        return self.card.hopper and weight.format.codes_per_byte == 2


def _stored(operands: Operands, out: Tensor | None = None) -> Tensor:
    x, weight = operands.x, operands.weight
    out = x.new_empty(x.shape[0], weight.values.shape[0]) if out is None else out
    operands.multiply(Output(Epilogue.STORE, out))
    return out


def _is_bf16(norm: Norm | None) -> bool:
    return norm is not None and norm.weight.dtype is torch.bfloat16


def _writes_heads(plan: tuple[int, ...], heads: Heads, kv: Tensor) -> bool:
    """Whether the GEMM's epilogue can do the work of `rope_and_cache`."""
    if heads.key_cos_sin is None or heads.value_norm or kv.shape[4] > _WIDEST_FUSED_HEAD:
        return False
    if not heads.query_norm and not heads.key_norm:
        return True
    # A head's norm needs the whole head, which only the lanes of a wide tile hold.
    is_wide = isinstance(plan, DensePlan) and plan.tile_outputs >= WIDE
    has_bf16_norms = _is_bf16(heads.query_norm) and _is_bf16(heads.key_norm)
    return is_wide and has_bf16_norms and heads.bias is None
