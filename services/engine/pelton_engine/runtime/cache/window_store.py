"""The device's side of the windowed layers."""

import numpy as np

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.cache.window import Entries, WindowSize, most_pages
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.model.step import WINDOWS
from pelton_engine.runtime.cache.paged_store import PagedStore
from pelton_engine.runtime.cache.store import Limits, Rows, full_layers
from pelton_engine.runtime.memory import token_bytes
from pelton_kernels.transfer import upload
from pelton_kernels.types import count_up

_LARGEST_SHARE = 2 / 3  # of the budget, so that long sequences have room in the full pages
_SHORTEST_STEP = 128  # tokens, to which a small pool may cut a step's budget


def windowed_layers(spec: ModelSpec) -> dict[int, Attention]:
    return {i: each for i, each in spec.attentions.items() if each.window and each.kv_of is None}


class WindowStore(PagedStore):
    name = WINDOWS

    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        layers = windowed_layers(spec)
        super().__init__(layers, layers[min(layers)], limits)
        self._window = self._kind.window or limits.context
        self._full_page_bytes = (
            token_bytes(full_layers(spec, limits), limits.kv_dtype) * PAGE_TOKENS
        )
        self._longest = pages_for(min(limits.context, limits.cache_tokens or limits.context))

    def units_within(self, budget: int) -> int:
        """What every slot could hold, and as much again for prefixes; or else a share."""
        slots, uncut = self._limits.slots, self._limits.uncut_tokens
        step_tokens, shortest = max(self._limits.step_tokens, uncut), max(_SHORTEST_STEP, uncut)
        useful = 2 * (slots * (most_pages(self._window, 1) + 1) + pages_for(2 * step_tokens))
        if self._limits.cache_tokens is not None:
            return min(useful, pages_for(self._limits.cache_tokens))
        fitting = budget // self.unit_bytes
        if self._full_page_bytes:  # more pages than the full layers have could not be used
            in_step = budget // (self.unit_bytes + self._full_page_bytes)
            fitting = min(useful, in_step, int(_LARGEST_SHARE * fitting))
        return max(fitting, min(self._longest, most_pages(self._window, 2 * shortest)))

    def bytes_for(self, units: int) -> int:
        return units * self.unit_bytes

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

    def begin(self, laid_out: list[Entries] | None, rows: Rows) -> None:
        if not laid_out:
            return
        width = self._pages.shape[1]
        runs = [(slot * width + first, len(pages)) for slot, first, pages in laid_out]
        indices = count_up(*np.array(runs, np.int32).T)
        pages = np.array([page for each in laid_out for page in each.pages], np.int32)
        self._pages.ravel()[indices] = pages
        device_indices, device_pages = upload([indices, pages], self._tables.device)
        self._tables.view(-1)[device_indices] = device_pages
