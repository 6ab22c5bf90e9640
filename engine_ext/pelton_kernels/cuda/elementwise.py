"""The passes around a GEMM that no GEMM kernel fuses: norms.cu and activations.cu."""

import torch
from torch import Tensor

from pelton_kernels.cuda.native import empty, kernels, norm_fields
from pelton_kernels.types import Activation, Batch, Heads, Norm

_WIDEST_FUSED_HEAD = 128


class CudaElementwise:
    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(residual) if norm else None
        if norm and is_narrow(norm) and not post_norm:
            kernels.add_rms_norm(residual, pending, *norm_fields(norm), out)
        else:
            added = (pending, *norm_fields(post_norm), scale)
            kernels.post_norm_add_norm(residual, *added, *norm_fields(norm), out)
        return residual if out is None else out

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = empty(len(gate_up), gate_up.shape[1] // 2)
        kernels.activate(gate_up, activation, out)
        return out

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        out = torch.empty_like(gate)
        kernels.gate_ple(gate, projected, looked_up, *norm_fields(norm), activation, out)
        return out

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        kernels.cap_logits(logits, cap)


def is_narrow(norm: Norm | None) -> bool:
    """Whether the kernels that fuse a norm can read its weight."""
    return norm is None or norm.weight.dtype is torch.bfloat16


def can_fuse(heads: Heads, kv: Tensor) -> bool:
    norm, is_usual = heads.query_norm, heads.key_cos_sin is not None and heads.value_norm is None
    takes_norm = norm is None or (is_narrow(norm) and norm.gain == 1)
    return is_usual and takes_norm and kv.shape[4] <= _WIDEST_FUSED_HEAD


def norm_heads(qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, _, _, size = kv.shape
    written = 0 if heads.key_cos_sin is None else 2 * kv_heads
    q = empty(len(qkv), qkv.shape[1] // size - written, size)
    cos_sin = (heads.query_cos_sin, heads.key_cos_sin if written else heads.query_cos_sin)
    norms = (heads.query_norm, heads.key_norm, heads.value_norm)
    fields = (field for norm in norms for field in norm_fields(norm))
    kernels.norm_heads(qkv, q, kv, heads.bias, *cos_sin, batch.positions, batch.cache_rows, *fields)
    return q
