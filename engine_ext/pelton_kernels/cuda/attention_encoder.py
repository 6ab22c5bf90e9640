"""Attention within packed items. `EncoderAttention` in launchers.h has the plan's layout."""

import numpy as np
from torch import Tensor

from pelton_kernels.cuda.native import kernels
from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.types import Ints, count_up


class CudaEncoderAttention:
    def plan_items(self, lengths: Ints, heads: int, head_size: int) -> Ints:
        return plan_blocks(lengths, kernels.encoder_block_rows(head_size))

    def encoder_attention(self, qkv: Tensor, items: Tensor, scale: float) -> Tensor:
        rows, _, heads, head_size = qkv.shape
        out = qkv.new_empty(rows, heads * head_size)
        kernels.encoder_attention((qkv, items, scale, out))
        return out


def plan_blocks(lengths: Ints, block_rows: int) -> Ints:
    """A count, then an `EncoderItem` per block of each item's rows, longest first."""
    blocks = ceil_div(lengths, block_rows)
    wholes = np.array([lengths.cumsum() - lengths, lengths]).repeat(blocks, axis=1)
    items = np.vstack([wholes, count_up(np.zeros_like(blocks), blocks) * block_rows]).T
    items = items[(-items[:, 1]).argsort(kind="stable")]
    return np.concatenate([len(items), items], axis=None, dtype=np.int32)
