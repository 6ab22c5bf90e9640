"""An encoder's ops, one item at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from pelton_kernels.encoder import HeadNorms, LayerNorm
from pelton_kernels.reference.gemm import rms_norm, rotate
from pelton_kernels.types import Ints


class ReferenceEncoder:
    def add_layer_norm(
        self, residual: Tensor, pending: Tensor | None, norm: LayerNorm, keeps_sum: bool = True
    ) -> Tensor:
        total = residual.float() if pending is None else residual.float() + pending
        if keeps_sum:
            total = residual.copy_(total).float()
        weight, bias = norm.weight.float(), norm.bias.float()
        return layer_norm(total, weight.shape, weight, bias, norm.eps).to(residual.dtype)

    def rotate_heads(self, qkv: Tensor, cos_sin: Tensor, norms: HeadNorms | None = None) -> None:
        for part, norm in enumerate(norms or (None, None)):
            heads = rms_norm(qkv[:, part].float(), norm)
            qkv[:, part] = rotate(heads, cos_sin) if part < 2 else heads

    def plan_items(self, lengths: Ints, heads: int, head_size: int) -> Ints:
        """Its words are the items' ends."""
        return lengths.cumsum(dtype=np.int32)

    def encoder_attention(self, qkv: Tensor, items: Tensor, scale: float) -> Tensor:
        out = torch.empty_like(qkv[:, 0])
        for first, end in pairwise([0, *filter(None, items.tolist())]):
            q, k, v = qkv[first:end].permute(1, 2, 0, 3).float()
            out[first:end] = scaled_dot_product_attention(q, k, v, scale=scale).transpose(0, 1)
        return out.flatten(1)

    def mean_rows(self, x: Tensor, first_rows: Tensor, last_rows: Tensor) -> Tensor:
        ranges = zip(first_rows.tolist(), last_rows.tolist(), strict=True)
        return torch.stack([x[first : last + 1].float().mean(0) for first, last in ranges])

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)
