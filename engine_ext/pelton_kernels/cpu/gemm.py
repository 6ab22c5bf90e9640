"""GEMMs, and what comes before and after them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pelton_kernels.cpu.native import Native, batch_tensors, norm_fields, weight_fields
from pelton_kernels.cpu.packing import Packer
from pelton_kernels.types import SILU, Activation, Batch, Heads, Norm
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Weight


class CpuGemm(Unfused):
    _native: Native

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._packer = Packer()

    def pack(self, weight: Weight) -> Weight:
        return self._packer.pack(weight)

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        return True

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        lookup = (tokens, last_tokens, weight_fields(table), scale)
        return self._run("begin_step", *lookup, batch_tensors(batch), self._dtype)

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        return self._run("linear", x, weight_fields(weight), None, out)

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor:
        return self._run("linear", x, weight_fields(weight), activation, None)

    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        added = (pending, *norm_fields(post_norm), scale)
        return self._run("add_rms_norm", residual, *added, *norm_fields(norm))

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        return self._run("gate_ple", gate, projected, looked_up, *norm_fields(norm), activation)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        self._native("cap_logits", logits, cap)

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        cos_sin = (heads.query_cos_sin, heads.key_cos_sin)
        norms = (heads.query_norm, heads.key_norm, heads.value_norm)
        fields = (field for norm in norms for field in norm_fields(norm))
        arguments = (qkv, *cos_sin, heads.bias, *fields, kv, batch_tensors(batch))
        return self._run("rope_and_cache", *arguments)

    def _run(self, op: str, *arguments: object) -> Tensor:
        result: Tensor = self._native(op, *arguments)
        return result
