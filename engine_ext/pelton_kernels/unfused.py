"""The fused ops, as separate passes. A kernel that fuses them has the same bits."""

from abc import ABC, abstractmethod

from torch import Tensor

from pelton_kernels.types import SILU, Activation, Batch, Experts, Heads, Norm
from pelton_kernels.weights import Weight


class Unfused(ABC):
    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, pending: Tensor | None, norm: Norm | None
    ) -> Tensor: ...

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

    def normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.add_rms_norm(x, None, norm) if norm else x

    def norm_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, out: Tensor | None = None
    ) -> Tensor:
        return self.linear(self.normed(x, norm), weight, out)

    def qkv_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        return self.rope_and_cache(self.linear(self.normed(x, norm), weight), heads, kv, batch)

    def gated_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        return self.gated_linear(self.normed(x, norm), weight, activation)

    def residual_gemm(self, x: Tensor, weight: Weight, residual: Tensor) -> Tensor | None:
        return self.linear(x, weight)

    def residual_moe(
        self,
        x: Tensor,
        norm: Norm | None,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None,
        residual: Tensor,
    ) -> Tensor | None:
        return self.moe(self.normed(x, norm), experts, batch, extra)
