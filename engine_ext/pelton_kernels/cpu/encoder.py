"""An encoder's ops."""

import torch
from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.encoder import HeadNorms, LayerNorm
from pelton_kernels.reference.encoder import ReferenceEncoder


class CpuEncoder(ReferenceEncoder):
    """The attention kernel divides its own work, from the reference's plan."""

    _native: Native

    def add_layer_norm(
        self, residual: Tensor, pending: Tensor | None, norm: LayerNorm, keeps_sum: bool = True
    ) -> Tensor:
        return self._native.tensor("add_layer_norm", residual, pending, *norm, keeps_sum)

    def rotate_heads(self, qkv: Tensor, cos_sin: Tensor, norms: HeadNorms | None = None) -> None:
        self._native("rotate_heads", qkv.view(len(qkv), -1), cos_sin, *(norms or [None] * 3))

    def encoder_attention(self, qkv: Tensor, items: Tensor, scale: float) -> Tensor:
        rows, _, heads, _ = qkv.shape
        return self._native.tensor("encoder_attention", qkv.view(rows, -1), heads, items, scale)

    def mean_rows(self, x: Tensor, first_rows: Tensor, last_rows: Tensor) -> Tensor:
        return self._native.tensor("mean_rows", x, first_rows, last_rows)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """torch would wake threads of its own, which then spin on the kernels' cores."""
        return torch.from_numpy(x.view(torch.uint8).numpy().take(rows.numpy(), 0)).view(x.dtype)
