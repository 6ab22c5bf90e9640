"""Attention, one sequence at a time."""

import torch
from torch import Tensor

from pelton_kernels.types import PAGE_TOKENS, AttentionPlan, Batch, Prefixes, Spans


class ReferenceAttention:
    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        return AttentionPlan()

    def attention_room(self, rows: int) -> int:
        return 0

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        out = torch.empty_like(q)
        for slot in set(batch.slots.tolist()):
            rows = (batch.slots == slot).nonzero()[:, 0]
            positions = batch.positions[rows]
            length = int(positions.max()) + 1
            pages = batch.block_tables[slot, : -(-length // PAGE_TOKENS)]
            k, v = kv[pages].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            visible = torch.arange(length, device=q.device) <= positions[:, None]
            attended = torch.nn.functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1).float(), k, v, attn_mask=visible, enable_gqa=True
            )
            out[rows] = attended.transpose(0, 1).to(q.dtype)
        return out.flatten(1)
