"""Launches the attention kernels that a step's plan has work for."""

import torch
from torch import Tensor

from pelton_kernels.cuda.attention_plans import (
    DECODE,
    MAX_DECODE_ITEMS,
    PROMPT,
    STRANDS,
    AttentionPlanner,
)
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.types import Batch

_SPARE_DECODE_ITEMS = 16  # a launch has blocks for this many segments beyond one a row
_MIXED_DECODE_ITEMS = 256  # and for no more than this beside prompts, which have most of the rows


class CudaAttention(AttentionPlanner):
    def __init__(self, query_heads: int, kv_heads: int, head_size: int) -> None:
        super().__init__(query_heads // kv_heads, kernels.prompt_item_pairs(head_size))
        partial_floats = query_heads * STRANDS * (head_size + 4)
        self._partials = torch.empty(MAX_DECODE_ITEMS, partial_floats, device="cuda")
        self._arrivals = torch.zeros(MAX_DECODE_ITEMS, kv_heads, dtype=torch.int32, device="cuda")

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        rows, heads, head_size = q.shape
        out, launched = empty(rows, heads * head_size), batch.attention_kernels
        job = (q, kv, batch.block_tables, out, batch.attention_work)
        if launched & DECODE:
            most = _MIXED_DECODE_ITEMS if launched & PROMPT else MAX_DECODE_ITEMS
            expected = min(rows + _SPARE_DECODE_ITEMS, most)
            kernels.decode_attention(*job, expected, self._partials, self._arrivals)
        if launched & PROMPT:
            kernels.prompt_attention(*job)
        return out
