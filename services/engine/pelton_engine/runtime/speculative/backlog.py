"""Rows whose KV a resting drafter has yet to write.

Writing one row costs as much as writing many, in weights to read and in launches. So while nothing
is drafted, a few decoding sequences' rows wait until one of them fills a page.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import PAGE_TOKENS, StepPlan
from pelton_engine.runtime.cache.paged_store import PagedStore
from pelton_engine.runtime.cache.store import Rows
from pelton_kernels.types import Ints

_MOST_ROWS = 64


class Backlog:
    def __init__(self, sources: Sequence[Tensor], store: PagedStore) -> None:
        """Each step leaves what its rows' KV is made from at the start of the `sources`."""
        self._sources, self._store = sources, store
        self._kept = [each.new_empty(_MOST_ROWS, *each.shape[1:]) for each in sources]
        self._places: list[tuple[Ints, Ints, Ints]] = []
        self._count = 0
        self._admitted: list[int] = []  # slots, by the last step

    def takes(self, plan: StepPlan, rows: Rows, sampled: Ints) -> bool:
        """Call this after every step. A full page may be shared, so no row of it may wait."""
        count, self._admitted = len(rows.tokens), [each.slot for each in plan.admissions]
        if plan.proposals.drafts or plan.drafted or self._admitted or len(sampled) < count:
            return False
        if self._count + count > _MOST_ROWS or ((rows.positions + 1) % PAGE_TOKENS == 0).any():
            return False
        for kept, source in zip(self._kept, self._sources, strict=True):
            kept[self._count : self._count + count].copy_(source[:count])
        cache_rows = self._store.cache_rows(rows.slots, rows.positions)
        self._places.append((rows.positions, rows.slots, cache_rows))
        self._count += count
        return True

    def give(self, rows: Rows) -> tuple[list[Tensor], Ints] | None:
        """All that it has: of each source, and a line each of positions, slots and cache rows.

        The slot and pages of a sequence that is not among `rows` may have a new owner.
        """
        if not self._count:
            return None
        scratch = [self._store.scratch_slot], [self._store.scratch_row]
        live_slots = [slot for slot in rows.spans.slots if slot not in self._admitted]
        places = np.concatenate(self._places, axis=1, dtype=np.int32)
        places[1:, ~np.isin(places[1], live_slots)] = scratch
        kept = [each[: self._count] for each in self._kept]
        self._places, self._count = [], 0
        return kept, places
