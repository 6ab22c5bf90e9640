"""Turns a plan's spans into rows, and keeps the block tables that place them in the pool."""

from array import array
from dataclasses import dataclass

import numpy as np
import torch

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import PAGE_TOKENS, StepPlan
from pelton_engine.runtime.cascade import SHORTEST_SHARED, group_by_prefix
from pelton_engine.runtime.transfer import overwrite
from pelton_kernels.types import Ints, Prefixes, Spans, count_up


@dataclass(frozen=True, slots=True)
class Rows:
    """A step on the host: one row per token."""

    spans: Spans
    logit_rows: Ints  # per span
    tokens: Ints
    positions: Ints
    slots: Ints
    cache_rows: Ints
    prefixes: Prefixes | None

    def columns(self) -> tuple[Ints, Ints, Ints, Ints]:
        return self.tokens, self.positions, self.slots, self.cache_rows

    def span_of_row(self) -> Ints:
        return np.arange(len(self.logit_rows), dtype=np.int32).repeat(self.spans.lengths)

    def wanted(self) -> tuple[Ints | None, "Rows"]:
        """The indices of the rows that need logits, or None if all do; and those rows."""
        if len(self.tokens) == self.logit_rows.sum():
            return None, self
        return self._trailing(self.logit_rows)

    def last(self) -> tuple[Ints, "Rows"]:
        counts = np.zeros_like(self.logit_rows)
        counts[-1] = 1
        return self._trailing(counts)

    def _trailing(self, counts: Ints) -> tuple[Ints, "Rows"]:
        slots, starts, lengths = self.spans
        indices = count_up(lengths.cumsum(dtype=np.int32) - counts, counts)
        spans = Spans(slots, starts + lengths - counts, counts)
        tokens, positions, slots, cache_rows = (column[indices] for column in self.columns())
        return indices, Rows(spans, counts, tokens, positions, slots, cache_rows, self.prefixes)


class BlockTables:
    """Each slot's pages, on the host and on the device.

    A step enters the pages that it writes in the device's copy itself, so only pages that come
    from the prefix cache are uploaded.
    """

    def __init__(self, slots: int, max_context: int, device: torch.device) -> None:
        shape = (slots, pages_for(max_context))
        self._pages = np.zeros(shape, np.int32)
        self._lengths = [0] * slots
        self._prefixes: Prefixes | None = None
        self.on_device = torch.zeros(shape, dtype=torch.int32, device=device)

    def lay_out(self, plan: StepPlan) -> Rows:
        for admission in plan.admissions:
            self._lengths[admission.slot] = 0
            if self._prefixes:
                self._prefixes.groups[admission.slot] = admission.slot
                self._prefixes.keys[admission.slot] = 0
        tokens, has_new_sharer = array("i"), False
        for slot, start, span_tokens, new_pages, _ in plan.spans:
            tokens.extend(span_tokens)
            if new_pages:
                held = self._lengths[slot]
                self._lengths[slot] = held + len(new_pages)
                self._pages[slot, held : held + len(new_pages)] = new_pages
                if start and not held:
                    overwrite(self.on_device[slot], [self._pages[slot, : len(new_pages)]])
                    has_new_sharer |= start >= SHORTEST_SHARED
        slots, starts, token_runs, _, logit_rows = zip(*plan.spans, strict=True)
        spans = Spans(*np.array([slots, starts, list(map(len, token_runs))], np.int32))
        if has_new_sharer:  # groups stay right as their members end
            self._prefixes = group_by_prefix(self._pages, spans.slots, spans.starts)
        positions = count_up(spans.starts, spans.lengths)
        row_slots = spans.slots.repeat(spans.lengths)
        page_index, offsets = np.divmod(positions, PAGE_TOKENS)
        return Rows(
            spans,
            np.array(logit_rows, np.int32),
            np.frombuffer(tokens, np.int32),
            positions,
            row_slots,
            self._pages[row_slots, page_index] * PAGE_TOKENS + offsets,
            self._prefixes,
        )
