"""Rows whose KV a block drafter has yet to write.

Writing one row costs as much as writing many: it reads a fifth of the drafter's weights. So while
nothing is drafted, a few decoding sequences' rows wait until one of them fills a page.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.runtime.cache.paged_store import PagedStore
from pelton_engine.runtime.cache.store import Rows
from pelton_kernels.types import Ints

_MOST_ROWS = 64


class Backlog:
    def __init__(self, hidden: Tensor, store: PagedStore) -> None:
        """`hidden` is where each step leaves its rows' hidden states."""
        self._hidden, self._store = hidden, store
        self._kept = hidden.new_empty(_MOST_ROWS, hidden.shape[1])
        self._places: list[tuple[Ints, Ints, Ints]] = []
        self._count = 0

    def takes(self, rows: Rows) -> bool:
        """A full page may be shared or copied, so no row of it may wait."""
        count = len(rows.tokens)
        if self._count + count > _MOST_ROWS or ((rows.positions + 1) % PAGE_TOKENS == 0).any():
            return False
        self._kept[self._count : self._count + count].copy_(self._hidden[:count])
        cache_rows = self._store.cache_rows(rows.slots, rows.positions)
        self._places.append((rows.positions, rows.slots, cache_rows))
        self._count += count
        return True

    def give(self, live_slots: Iterable[int]) -> tuple[Tensor, Ints] | None:
        """All that it has: hidden states, and a line each of positions, slots and cache rows.

        The pages of any other slot's rows may have a new owner.
        """
        if not self._count:
            return None
        places = np.concatenate(self._places, axis=1, dtype=np.int32)
        places[2, ~np.isin(places[1], list(live_slots))] = self._store.scratch_row
        hidden = self._kept[: self._count]
        self._places, self._count = [], 0
        return hidden, places
