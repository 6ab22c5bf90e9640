"""The decoder's projections as separate passes. A kernel that fuses them has the same bits."""

from abc import ABC, abstractmethod

from torch import Tensor

from pelton_kernels.types import SILU, Activation, Batch, Experts, Heads, Norm, Residual
from pelton_kernels.weights import Weight


class Unfused(ABC):
    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor: ...

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor: ...

    @abstractmethod
    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor: ...

    def narrow(self, stream: Residual, rows: Tensor, batch: Batch) -> None:
        stream.keep(rows)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def qkv_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        qkv = self.linear(self.add_rms_norm(stream, norm), weight)
        return self.rope_and_cache(qkv, heads, kv, batch)

    def gated_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        return self.gated_linear(self.add_rms_norm(stream, norm), weight, activation)

    def residual_gemm(self, stream: Residual, x: Tensor, weight: Weight) -> None:
        stream.pending = self.linear(x, weight)

    def residual_moe(
        self,
        stream: Residual,
        norm: Norm,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
    ) -> None:
        stream.pending = self.moe(self.add_rms_norm(stream, norm), experts, batch, extra)

    def logits_gemm(self, stream: Residual, norm: Norm, weight: Weight, out: Tensor) -> None:
        self.linear(self.add_rms_norm(stream, norm), weight, out)
