"""Matrix products, and what comes before and after them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pelton_kernels.types import PAGE_TOKENS, Batch, Heads, Norm, Residual
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import FP8, Weight, to_fp8


class ReferenceProjections(Unfused):
    def pack(self, weight: Weight) -> Weight:
        return weight

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        return False

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        pages = batch.cache_rows // PAGE_TOKENS
        batch.block_tables[batch.slots, batch.positions // PAGE_TOKENS] = pages
        tokens = torch.where(tokens < 0, last_tokens[batch.slots], tokens).clamp(min=0)
        return table.widened(torch.bfloat16)[tokens] * scale

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        product = torch.nn.functional.linear(x, weight.widened(x.dtype), weight.bias)
        return product if out is None else out.copy_(product)

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        if stream.pending is not None:
            stream.values += stream.pending
            stream.pending = None
        return _rms_norm(stream.values.float(), norm).to(stream.values.dtype)

    def gated_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self.silu_mul(self.linear(x, weight))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up[:, 0::2].float(), gate_up[:, 1::2].float()
        return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, _, head_size = kv.shape
        values = qkv.float() if heads.bias is None else qkv.float() + heads.bias
        values = values.view(len(qkv), -1, head_size)
        q, k, v = values.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if heads.query_norm is not None and heads.key_norm is not None:
            q, k = _rms_norm(q, heads.query_norm), _rms_norm(k, heads.key_norm)
        pages, offsets = batch.cache_rows // PAGE_TOKENS, batch.cache_rows % PAGE_TOKENS
        kept = torch.stack([_rotate(k, heads.key_turns[batch.positions]), v], dim=2).to(qkv.dtype)
        kv[pages, :, :, offsets] = to_fp8(kept) if kv.dtype == FP8 else kept
        return _rotate(q, heads.query_turns[batch.positions]).to(qkv.dtype)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain * norm.weight


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    cos, sin = turns[:, None].unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)
