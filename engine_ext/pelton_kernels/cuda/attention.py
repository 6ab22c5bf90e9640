"""Launches the attention kernels that a step's plan has work for."""

import torch
from torch import Tensor

from pelton_kernels.cuda.attention_plans import (
    CASCADE,
    DECODE,
    MAX_PARTIALS,
    PREFILL,
    SUBSPLITS,
    TILE_KEYS,
    WIDEST_SLICE,
    AttentionPlanner,
    ItemLimits,
)
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.ops import Planner
from pelton_kernels.types import AttentionKind, Batch

_SPARE_DECODE_ITEMS = 16  # a launch has blocks for this many splits beyond one a row
_MIXED_DECODE_ITEMS = 256  # and for no more than this beside prompts, which have most of the rows
_PARTIAL_SOFTMAX_FLOATS = 8
_WORTH_A_LAUNCH = 24 << 20  # values of keys and values, which take longer to read than a launch


class _KindPlanner(AttentionPlanner):
    def __init__(self, kind: AttentionKind) -> None:
        prefill_pairs, cascade_pairs, units_at_once = kernels.item_limits(kind.head_size)
        items_at_once = max(1, units_at_once // (kind.kv_heads * _slices(kind)))
        super().__init__(
            kind.query_heads // kind.kv_heads,
            ItemLimits(prefill_pairs, cascade_pairs, items_at_once),
            least_saving=_WORTH_A_LAUNCH // (2 * TILE_KEYS * kind.kv_heads * kind.head_size),
            window=kind.window,
        )


class CudaAttention:
    def __init__(self, multiprocessors: int) -> None:
        self._partials = torch.empty(0, device="cuda")
        self._arrivals = torch.empty(0, dtype=torch.int32, device="cuda")
        self._multiprocessors = multiprocessors

    def planner(self, kind: AttentionKind) -> Planner:
        self._make_room(kind)
        return _KindPlanner(kind)

    def _make_room(self, kind: AttentionKind) -> None:
        """Layers run one after another, so all kinds share a workspace."""
        head_floats = kind.head_size + _slices(kind) * _PARTIAL_SOFTMAX_FLOATS
        floats = MAX_PARTIALS * kind.query_heads * SUBSPLITS * head_floats
        if floats > len(self._partials):
            self._partials = self._partials.new_empty(floats)
        if (meetings := MAX_PARTIALS * kind.kv_heads * _slices(kind)) > len(self._arrivals):
            self._arrivals = self._arrivals.new_zeros(meetings)

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, head_size = q.shape
        out, launched = empty(rows, heads * head_size), batch.attention_kernels
        job = (q, kv, batch.block_tables, out, batch.attention_work)
        if launched & CASCADE and not window:
            kernels.cascade_attention(*job, self._partials)
        if launched & DECODE:
            most = _MIXED_DECODE_ITEMS if launched & PREFILL else MAX_PARTIALS
            expected = min(rows + _SPARE_DECODE_ITEMS, most)
            workspace = (self._partials, self._arrivals)
            # A third block to a multiprocessor suits short units, or lets all of them run at once.
            blocks = ceil_div(rows * kv.shape[1], self._multiprocessors)
            is_crowded = bool(launched & CASCADE) or blocks == 3
            kernels.decode_attention(*job, window, sinks, expected, is_crowded, *workspace)
        if launched & PREFILL:
            kernels.prefill_attention(*job, window, sinks)
        return out


def _slices(kind: AttentionKind) -> int:
    return ceil_div(kind.head_size, WIDEST_SLICE)
