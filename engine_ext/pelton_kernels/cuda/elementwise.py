"""The passes around a GEMM, where its kernel does not fuse them."""

import torch
from torch import Tensor

from pelton_kernels.cuda.native import kernels
from pelton_kernels.types import Activation, Batch, Heads, Norm, Pointwise


class CudaElementwise:
    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(residual) if norm else residual
        kernels.add_rms_norm(residual, pending, post_norm, scale, norm, out)
        return out

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        q = empty_queries(qkv, qkv.shape[1], heads, kv)
        kernels.rope_and_cache(qkv, (q, kv, heads, batch.positions, batch.cache_rows))
        return q

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, width = gate_up.shape
        out = gate_up.new_empty(rows, width // 2)
        kernels.activate(gate_up, activation, out)
        return out

    def pointwise(self, x: Tensor, function: Pointwise) -> Tensor:
        if function is not Pointwise.IDENTITY:
            kernels.pointwise(x, None, function)
        return x

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        out = torch.empty_like(gate)
        kernels.gate_ple(gate, (projected, looked_up, norm), activation, out)
        return out

    def copy_rows(self, source: Tensor, out: Tensor, scale: float) -> None:
        torch.mul(source, scale, out=out)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        kernels.cap_logits(logits, cap)


def empty_queries(x: Tensor, width: int, heads: Heads, kv: Tensor) -> Tensor:
    """For a projection of x to this width."""
    _, kv_heads, _, _, size = kv.shape
    cached_heads = 0 if heads.key_cos_sin is None else 2 * kv_heads
    return x.new_empty(x.shape[0], width // size - cached_heads, size)
