"""An encoder's ops, other than attention."""

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.native import kernels
from pelton_kernels.encoder import HeadNorms, LayerNorm

_HEAD_SIZES = (32, 64, 72, 80)
_WIDTH_MULTIPLE = 64


class CudaEncoder:
    def add_layer_norm(
        self, residual: Tensor, pending: Tensor | None, norm: LayerNorm, keeps_sum: bool = True
    ) -> Tensor:
        out = torch.empty_like(residual)
        kernels.add_layer_norm(residual, pending, norm, keeps_sum, out)
        return out

    def rotate_heads(self, qkv: Tensor, cos_sin: Tensor, norms: HeadNorms | None = None) -> None:
        rows, _, heads, _ = qkv.shape
        kernels.rotate_heads(qkv.view(rows, -1), heads, cos_sin, *(norms or [None] * 3))

    def mean_rows(self, x: Tensor, first_rows: Tensor, last_rows: Tensor) -> Tensor:
        out = x.new_empty(len(first_rows), x.shape[1], dtype=torch.float32)
        kernels.mean_rows(x, first_rows, last_rows, len(out), out)
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """torch copies value by value, so it is given 16 bytes as one."""
        return x.view(torch.complex128).index_select(0, rows).view(x.dtype)


def check_encoder(hidden_size: int, heads: int, head_size: int) -> None:
    if head_size not in _HEAD_SIZES:
        problem = f"heads of size {' or '.join(map(str, _HEAD_SIZES))}, not {head_size}"
    elif odd := [n for n in (hidden_size, heads * head_size) if n % _WIDTH_MULTIPLE]:
        problem = f"hidden and attention sizes that are multiples of 64, not {odd[0]}"
    else:
        return
    raise KernelError(f"the GPU's encoder takes {problem}; this model runs with --device cpu")
