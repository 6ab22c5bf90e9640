"""The device's side of the windowed layers: their pages, block tables and attention plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.cache.window import Entries, WindowSize, most_pages
from pelton_engine.core.plan import PAGE_TOKENS, Span
from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.model.step import WINDOWS
from pelton_engine.runtime.batch import Rows
from pelton_engine.runtime.cache.store import Limits
from pelton_engine.runtime.memory import allocate_pages, full_layers, token_bytes
from pelton_engine.runtime.transfer import upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import AttentionKind, Batch, Ints, count_up

_LARGEST_SHARE = 2 / 3  # of the budget, so that long sequences have room in the full pages
_SHORTEST_STEP = 128  # tokens, to which a small pool may cut a step's budget


def windowed_layers(spec: ModelSpec) -> dict[int, Attention]:
    return {i: each for i, each in spec.attentions.items() if each.window and each.kv_of is None}


class WindowStore:
    name = WINDOWS

    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._layers, self._limits = windowed_layers(spec), limits
        [self._kind] = {
            AttentionKind(each.query_heads, each.kv_heads, each.head_size, each.window)
            for each in self._layers.values()
        }
        self._window = self._kind.window or limits.context
        self._page_bytes = token_bytes(self._layers, limits.kv_dtype) * PAGE_TOKENS
        self._full_page_bytes = token_bytes(full_layers(spec), limits.kv_dtype) * PAGE_TOKENS
        self._longest = pages_for(min(limits.context, limits.cache_tokens or limits.context))
        self._kernels: int | None = None  # of the latest plan

    def units_within(self, budget: int) -> int:
        """What every slot could hold, and as much again for prefixes; or else a share."""
        slots, step_tokens = self._limits.slots, self._limits.step_tokens
        useful = 2 * (slots * (most_pages(self._window, 1) + 1) + pages_for(2 * step_tokens))
        if self._limits.cache_tokens is not None:
            return min(useful, pages_for(self._limits.cache_tokens))
        fitting = budget // self._page_bytes
        if self._full_page_bytes:  # more pages than the full layers have could not be used
            in_step = budget // (self._page_bytes + self._full_page_bytes)
            fitting = min(useful, in_step, int(_LARGEST_SHARE * fitting))
        return max(fitting, min(self._longest, most_pages(self._window, 2 * _SHORTEST_STEP)))

    def bytes_for(self, units: int) -> int:
        return units * self._page_bytes

    def slots_for(self, units: int) -> int:
        return self._limits.slots

    def step_tokens_for(self, units: int) -> int:
        """A long prompt holds its window and two steps, which must leave others some room."""
        if units >= 2 * self._longest or units == pages_for(self._limits.cache_tokens or 0):
            return self._limits.step_tokens
        spare = (units - 1 - pages_for(self._window)) * PAGE_TOKENS
        return min(self._limits.step_tokens, max(spare // 4, _SHORTEST_STEP))

    def explain(self, units: int) -> str:
        return (
            f"windowed layers take {self.bytes_for(units) / 1e6:,.0f} MB beside the KV cache: "
            f"{units * PAGE_TOKENS:,} tokens, of which a request keeps its last {self._window:,}"
        )

    def size(self, units: int) -> WindowSize:
        return WindowSize(units, self._window)

    def allocate(self, units: int, ops: Ops) -> Mapping[int, Tensor]:
        """One more page, past these, is scratch."""
        limits = self._limits
        self._planner = ops.planner(self._kind)
        self._scratch_row = units * PAGE_TOKENS
        self._pages = np.zeros((limits.slots + 1, pages_for(limits.context)), np.int32)
        self._tables = torch.zeros(self._pages.shape, dtype=torch.int32, device=limits.device)
        return allocate_pages(self._layers, units + 1, limits.kv_dtype, limits.device)

    def rehearsal(self, spans: Sequence[Span]) -> list[Entries]:
        return []  # the tables start on the one page that there is

    def begin(self, laid_out: list[Entries], rows: Rows) -> None:
        if not laid_out:
            return
        width = self._pages.shape[1]
        runs = [(slot * width + first, len(pages)) for slot, first, pages in laid_out]
        places = count_up(*np.array(runs, np.int32).T)
        pages = np.array([page for each in laid_out for page in each.pages], np.int32)
        self._pages.ravel()[places] = pages
        device_places, device_pages = upload([places, pages], self._tables.device)
        self._tables.view(-1)[device_places] = device_pages

    def words(self, rows: Rows | None, size: int, narrowed: bool) -> Ints:
        """Each row's place in the pool, and then the plan."""
        words = np.zeros(size + self._planner.attention_room(size), np.int32)
        words[:size], self._kernels = self._scratch_row, None
        if rows:
            places, offsets = np.divmod(rows.positions, PAGE_TOKENS)
            words[: len(places)] = self._pages[rows.slots, places] * PAGE_TOKENS + offsets
            plan, self._kernels = self._planner.plan_attention(rows.spans)
            words[size : size + len(plan)] = plan
        return words

    def bind(self, words: Tensor, batch: Batch) -> Batch:
        """A graph launches the kernels of its shape, and any other step those of its plan."""
        size = len(batch.positions)
        return replace(
            batch,
            cache_rows=words[:size],
            block_tables=self._tables,
            attention_work=words[size:],
            attention_kernels=batch.attention_kernels if self._kernels is None else self._kernels,
        )
