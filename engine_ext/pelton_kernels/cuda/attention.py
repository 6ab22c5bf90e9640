"""Launches the attention kernels that a step's plan has work for."""

import torch
from torch import Tensor

from pelton_kernels.cuda.attention_plans import (
    CASCADE,
    DECODE,
    DEEP,
    PREFILL,
    SPARE_DECODE_ITEMS,
    SUBSPLITS,
    WIDEST_SLICE,
    AttentionPlanner,
)
from pelton_kernels.cuda.attention_routes import TILE_KEYS, KernelLimits
from pelton_kernels.cuda.native import kernels
from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.types import AttentionKind, Batch

_MANY_DECODE_ITEMS = 256  # for launches whose rows say little about their splits
_PARTIAL_SOFTMAX_FLOATS = 8
_WORTH_A_LAUNCH = 24 << 20  # values of keys and values, which take longer to read than a launch
# A step that needs more runs in waves, and eagerly. Its attention then takes longer than launching.
_WORKSPACE_FLOATS = 64 << 20
_FEWEST_PARTIALS, _MOST_PARTIALS = 2048, 8192


class CudaAttention:
    def __init__(self, multiprocessors: int) -> None:
        self._partials = torch.empty(0, device="cuda")
        self._arrivals = torch.empty(0, dtype=torch.int32, device="cuda")
        self._multiprocessors = multiprocessors

    def planner(self, kind: AttentionKind) -> AttentionPlanner:
        """Layers run one after another, so all kinds share a workspace."""
        slices = ceil_div(kind.head_size, WIDEST_SLICE)
        floats = kind.query_heads * SUBSPLITS * (kind.head_size + slices * _PARTIAL_SOFTMAX_FLOATS)
        partials = min(max(_WORKSPACE_FLOATS // floats, _FEWEST_PARTIALS), _MOST_PARTIALS)
        if partials * floats > len(self._partials):
            self._partials = self._partials.new_empty(partials * floats)
        units = kind.kv_heads * slices  # of a decode item
        if partials * units > len(self._arrivals):
            self._arrivals = self._arrivals.new_zeros(partials * units)
        prefill_pairs, cascade_pairs, resident, head_units = kernels.item_limits(kind.head_size)
        at_once = max(1, resident // (kind.kv_heads * head_units))
        per_head, unit_slices = self._multiprocessors / units, slices // head_units
        return AttentionPlanner(
            kind.query_heads // kind.kv_heads,
            KernelLimits(prefill_pairs, cascade_pairs, at_once, per_head, partials, unit_slices),
            least_saving=_WORTH_A_LAUNCH // (2 * TILE_KEYS * kind.kv_heads * kind.head_size),
            window=kind.window,
        )

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, head_size = q.shape
        out, work = q.new_empty(rows, heads * head_size), batch.attention_work
        tensors = (q, kv, batch.block_tables, out)
        for start, launched in ((0, batch.attention_kernels), *batch.attention_waves):
            items = work[start:] if start else work
            job = ((*tensors, window, sinks), items)
            if launched & CASCADE and not window:
                kernels.cascade_attention((*tensors, None, None), items, self._partials)
            if launched & PREFILL:  # see decodes_beside_prefill
                kernels.prefill_attention(*job, rows)
            if launched & DECODE:
                by_rows = min(rows + SPARE_DECODE_ITEMS, _FEWEST_PARTIALS)
                expected = _MANY_DECODE_ITEMS if launched & (PREFILL | DEEP) else by_rows
                workspace = (self._partials, self._arrivals)
                # A third block to a multiprocessor suits short units, or lets all run at once.
                blocks = ceil_div(rows * kv.shape[1], self._multiprocessors)
                is_crowded = bool(launched & CASCADE) or blocks == 3
                kernels.decode_attention(*job, expected, is_crowded, *workspace)
        return out
