"""What the full and the windowed layers share: pages, block tables and attention plans."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.model.layers.attention import attention_kind
from pelton_engine.model.spec import Attention
from pelton_engine.runtime.cache.store import Limits, Rows
from pelton_engine.runtime.cache.tiers.units import Units
from pelton_engine.runtime.memory import allocate_pages, token_bytes
from pelton_kernels.ops import Ops
from pelton_kernels.types import AttentionPlan, Batch, Ints, Prefixes


class PagedStore:
    """Rows that pad a step use a slot and a page that no request owns."""

    name: str

    def __init__(self, layers: Mapping[int, Attention], heads: Attention, limits: Limits) -> None:
        self._layers, self._limits = layers, limits
        self._kind = attention_kind(heads)
        self.scratch_slot = limits.slots
        self.prefixes: Prefixes | None = None
        self.unit_bytes = token_bytes(layers, limits.kv_dtype) * PAGE_TOKENS
        self.units = Units([])

    def allocate(self, units: int, ops: Ops) -> Mapping[int, Tensor]:
        limits = self._limits
        self._planner = ops.planner(self._kind)
        self.scratch_row = units * PAGE_TOKENS
        self._pages = np.zeros((limits.slots + 1, pages_for(limits.context)), np.int32)
        self._tables = torch.zeros(self._pages.shape, dtype=torch.int32, device=limits.device)
        pools = allocate_pages(self._layers, units + 1, limits.kv_dtype, limits.device)
        self.units = Units(list(pools.values()))
        return pools

    def plan(self, rows: Rows) -> AttentionPlan:
        last_keys = rows.last_keys.get(self.name)
        if last_keys is not None and (last_keys > rows.positions).any():
            return self._planner.plan_mutual(rows.spans, last_keys, self.prefixes)
        return self._planner.plan_attention(rows.spans, self.prefixes)

    def idle_plan(self, size: int, kernels: int) -> AttentionPlan:
        return AttentionPlan(np.zeros(self._planner.attention_room(size), np.int32), kernels)

    def words(self, rows: Rows, plan: AttentionPlan, size: int, selected: bool) -> Ints:
        """Each row's place in the pool, and then the plan."""
        cache_rows = np.full(size, self.scratch_row, np.int32)
        cache_rows[: len(rows.slots)] = self.cache_rows(rows.slots, rows.positions)
        return np.concatenate([cache_rows, plan.words])

    def bind(self, words: Tensor, positions: Tensor, slots: Tensor, plan: AttentionPlan) -> Batch:
        return self.batch(positions, slots, words[: len(slots)], words[len(slots) :], plan)

    def cache_rows(self, slots: Ints, positions: Ints) -> Ints:
        indices, offsets = np.divmod(positions, PAGE_TOKENS)
        rows: Ints = self._pages[slots, indices] * PAGE_TOKENS + offsets
        return rows

    def batch(
        self,
        positions: Tensor,
        slots: Tensor,
        cache_rows: Tensor,
        work: Tensor,
        plan: AttentionPlan,
    ) -> Batch:
        rows = positions, slots, cache_rows
        return Batch(*rows, self._tables, work, plan.kernels, self.scratch_slot, plan.waves)
