"""GEMMs, and what comes before and after them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pelton_kernels.types import PAGE_TOKENS, SILU, Activation, Batch, Heads, Norm, Pointwise
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import FP8, Weight, quantize_rows_to_fp8, to_fp8

_POINTWISE: dict[Pointwise, Callable[[Tensor], Tensor]] = {
    Pointwise.IDENTITY: lambda x: x,
    Pointwise.GELU: torch.nn.functional.gelu,
    Pointwise.GELU_TANH: partial(torch.nn.functional.gelu, approximate="tanh"),
    Pointwise.SQUARED_RELU: lambda x: x.relu().square(),
    Pointwise.TANH: torch.tanh,
}


class ReferenceGemm(Unfused):
    def pack(self, weight: Weight) -> Weight:
        return weight

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        return False

    def begin_step(
        self, tokens: Tensor, pending: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        pages = batch.cache_rows // PAGE_TOKENS
        batch.block_tables[batch.slots, batch.positions // PAGE_TOKENS] = pages
        tokens = torch.where(tokens < 0, pending[(~tokens).clamp(min=0)], tokens).clamp(min=0)
        return table.with_rows(lambda rows: rows[tokens]).dequantized(torch.bfloat16) * scale

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        inputs, bias = weight.gather(x), weight.bias
        if weight.quantizes_inputs:
            values, scales = quantize_rows_to_fp8(inputs)
            inputs, bias = values.float() * scales, None if bias is None else bias.float()
        product = torch.nn.functional.linear(inputs, weight.dequantized(inputs.dtype), bias).to(
            x.dtype
        )
        return product if out is None else out.copy_(product)

    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        if pending is not None:
            total = residual.float() + rms_norm(pending.float(), post_norm)
            residual.copy_(total if scale is None else total * scale)
        return rms_norm(residual.float(), norm).to(residual.dtype) if norm else residual

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor:
        return self.activate(self.linear(x, weight), activation)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up[:, 0::2].float(), gate_up[:, 1::2].float()
        return _activate(gate, up, activation).to(gate_up.dtype)

    def pointwise_gemm(
        self, x: Tensor, weight: Weight, function: Pointwise, norm: Norm | None = None
    ) -> Tensor:
        return self.pointwise(self.norm_gemm(x, norm, weight), function)

    def pointwise(self, x: Tensor, function: Pointwise) -> Tensor:
        return x.copy_(_POINTWISE[function](x.float()))

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        up = rms_norm(projected.float(), norm) + looked_up.float()
        return _activate(gate.float(), up, activation).to(gate.dtype)

    def copy_rows(self, source: Tensor, out: Tensor, scale: float) -> None:
        torch.mul(source, scale, out=out)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        logits.copy_(cap * (logits.float() / cap).tanh())

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, _, head_size = kv.shape
        values = qkv.float() if heads.bias is None else qkv.float() + heads.bias
        values = values.view(len(qkv), -1, head_size)
        q = values
        if heads.key_cos_sin is not None:
            q, k, v = values.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
            k = rotate(rms_norm(k, heads.key_norm), heads.key_cos_sin[batch.positions])
            kept = torch.stack([k, rms_norm(v, heads.value_norm)], dim=2).to(qkv.dtype)
            pages, offsets = batch.cache_rows // PAGE_TOKENS, batch.cache_rows % PAGE_TOKENS
            kv[pages, :, :, offsets] = to_fp8(kept) if kv.dtype == FP8 else kept
        q = rms_norm(q, heads.query_norm)
        return rotate(q, heads.query_cos_sin[batch.positions]).to(qkv.dtype)


def _activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, up_shift = activation
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (gate * (slope + cubic * gate * gate)).sigmoid() * (up + up_shift)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain * norm.weight


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    cos, sin = cos_sin[:, None].unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)
