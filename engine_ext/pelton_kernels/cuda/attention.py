"""Launches the attention kernels that a step's plan has work for."""

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.attention_plans import (
    DECODE,
    MAX_PARTIALS,
    PREFIX,
    PROMPT,
    STRANDS,
    TILE_KEYS,
    AttentionPlanner,
    ItemLimits,
)
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.ops import Planner
from pelton_kernels.types import AttentionKind, Batch

_SPARE_DECODE_ITEMS = 16  # a launch has blocks for this many segments beyond one a row
_MIXED_DECODE_ITEMS = 256  # and for no more than this beside prompts, which have most of the rows
_PARTIAL_SOFTMAX_FLOATS = 8
_WORTH_A_LAUNCH = 24 << 20  # values of keys and values, which take longer to read than a launch


class CudaAttention(AttentionPlanner):
    def __init__(self, query_heads: int, kv_heads: int, head_size: int) -> None:
        prompt_pairs, prefix_pairs, units_at_once = kernels.item_limits(head_size)
        super().__init__(
            query_heads // kv_heads,
            ItemLimits(prompt_pairs, prefix_pairs, max(1, units_at_once // kv_heads)),
            least_saving=_WORTH_A_LAUNCH // (2 * TILE_KEYS * kv_heads * head_size),
        )
        partial_floats = query_heads * STRANDS * (head_size + _PARTIAL_SOFTMAX_FLOATS)
        self._partials = torch.empty(MAX_PARTIALS, partial_floats, device="cuda")
        self._arrivals = torch.zeros(MAX_PARTIALS, kv_heads, dtype=torch.int32, device="cuda")

    def planner(self, kind: AttentionKind) -> Planner:
        return self

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if window or sinks is not None:
            raise KernelError("the GPU kernels take no window or sinks; use --device cpu")
        rows, heads, head_size = q.shape
        out, launched = empty(rows, heads * head_size), batch.attention_kernels
        job = (q, kv, batch.block_tables, out, batch.attention_work)
        if launched & PREFIX:
            kernels.prefix_attention(*job, self._partials)
        if launched & DECODE:
            most = _MIXED_DECODE_ITEMS if launched & PROMPT else MAX_PARTIALS
            expected = min(rows + _SPARE_DECODE_ITEMS, most)
            kernels.decode_attention(
                *job, expected, bool(launched & PREFIX), self._partials, self._arrivals
            )
        if launched & PROMPT:
            kernels.prompt_attention(*job)
        return out
