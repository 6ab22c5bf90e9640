"""The ops on Hopper, with FP8 weights."""

import torch
from torch import Tensor

from pelton_kernels import fp8
from pelton_kernels.cuda import CudaOps
from pelton_kernels.cuda_plans import MAX_FP8_TOKENS
from pelton_kernels.types import Batch, Heads, Norm, Residual


class Fp8Ops(CudaOps):
    """Small steps widen the weights as they stream them, and large ones first, into a copy."""

    def pack(self, weight: Tensor) -> Tensor:
        return fp8.quantize(weight)

    def linear(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return super().linear(x, self._suit(weight, x), out)

    def project_qkv(
        self, stream: Residual, norm: Norm, weight: Tensor, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        weight = self._suit(weight, stream.values)
        return super().project_qkv(stream, norm, weight, heads, kv, batch)

    def project_gated(self, stream: Residual, norm: Norm, weight: Tensor) -> Tensor:
        return super().project_gated(stream, norm, self._suit(weight, stream.values))

    def _suit(self, weight: Tensor, x: Tensor) -> Tensor:
        if x.shape[0] <= MAX_FP8_TOKENS or weight.dtype != fp8.FP8:
            return weight
        widened = torch.empty_like(weight, dtype=x.dtype)
        self._kernels.widen(weight, widened)
        return widened
