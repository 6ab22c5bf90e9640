"""Attention, one sequence at a time."""

import numpy as np
import torch
from torch import Tensor

from pelton_kernels.ops import Planner
from pelton_kernels.types import (
    PAGE_TOKENS,
    AttentionKind,
    AttentionPlan,
    Batch,
    DraftRows,
    Ints,
    MovablePlan,
    Prefixes,
    Spans,
)

_DRAFTS, _MUTUAL = -1, -2  # in place of a plan's kernels: its words are the rows' last keys


def window_ends(batch: Batch) -> Tensor:
    """The position from which each row's window counts back."""
    return batch.attention_work if batch.attention_kernels == _DRAFTS else batch.positions


def last_keys(batch: Batch) -> Tensor:
    return batch.attention_work if batch.attention_kernels == _MUTUAL else window_ends(batch)


class ReferenceAttention:
    def planner(self, kind: AttentionKind) -> Planner:
        return self

    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        return AttentionPlan()

    def plan_mutual(
        self, spans: Spans, last_keys: Ints, prefixes: Prefixes | None = None
    ) -> AttentionPlan:
        return AttentionPlan(last_keys, _MUTUAL)

    def plan_drafts(self, rows: DraftRows, prefixes: Prefixes | None = None) -> MovablePlan:
        each = np.arange(len(rows.slots), dtype=np.int32)
        return MovablePlan(AttentionPlan(rows.last_keys, _DRAFTS), each, each, 0 * each)

    def attention_room(self, rows: int) -> int:
        return 0

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(q)
        for slot in set(batch.slots.tolist()):
            rows = (batch.slots == slot).nonzero()[:, 0]
            positions, lasts = window_ends(batch)[rows], last_keys(batch)[rows]
            end = int(lasts.max()) + 1
            keys = torch.arange(max(int(positions.min()) + 1 - (window or end), 0), end).to(
                q.device
            )
            pages = batch.block_tables[slot, keys // PAGE_TOKENS]
            k, v = kv[pages, :, :, keys % PAGE_TOKENS].permute(2, 1, 0, 3).float()
            ages = positions[:, None] - keys
            mask = torch.where((keys <= lasts[:, None]) & (ages < (window or end)), 0.0, -torch.inf)
            if sinks is not None:  # a key and a value of zeros, with the sink as its mask
                k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
                mask = torch.nn.functional.pad(mask, (0, 1)).repeat(len(sinks), 1, 1)
                mask[:, :, -1] = sinks[:, None]
            attended = torch.nn.functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1).float(), k, v, attn_mask=mask, enable_gqa=True
            )
            out[rows] = attended.transpose(0, 1).to(q.dtype)
        return out.flatten(1)
