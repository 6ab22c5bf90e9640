"""The cache group of layers with a sliding window, which holds only the pages still in sight."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pelton_engine.core.cache.group import SPARE_SHARE, prompt_pages
from pelton_engine.core.cache.pool import PagePool, pages_for
from pelton_engine.core.plan import PAGE_TOKENS, Capacity
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep


class WindowSize(NamedTuple):
    pages: int
    window: int

    def open(self, capacity: Capacity, reuses_prefixes: bool) -> "WindowGroup":
        in_flight = capacity.longest_span * (1 + capacity.overlaps)
        return WindowGroup(self, most_pages(self.window, in_flight), reuses_prefixes)


class Entries(NamedTuple):
    """Pages for a slot's block table."""

    slot: int
    first: int  # the place of pages[0]
    pages: list[int]


def most_pages(window: int, in_flight: int) -> int:
    """That a sequence holds with this many tokens in uncommitted steps."""
    return pages_for(window - 1 + in_flight) + 1


@dataclass(slots=True)
class _Holding:
    """A sequence's pages. Every count is of pages from its start."""

    first: int
    keyed: int
    entered: int  # in the runner's table
    pages: list[int] = field(default_factory=list)  # from `first` on
    set_aside: int = 0  # those among them


class WindowGroup:
    """A page is taken by the step that writes it, and released by the commit that leaves it behind.

    It keeps its key then. It is wanted if a later prompt is likely to go on from it, else spare.
    Pages that sequences share are set aside for each, since each moves on to pages of its own.
    """

    def __init__(self, size: WindowSize, most: int, reuses_prefixes: bool) -> None:
        self.total, self._window = size
        self.pool = PagePool(self.total, self.total // SPARE_SHARE)
        self._most = most
        self._reuses_prefixes = reuses_prefixes
        self._holdings: dict[Sequence, _Holding] = {}
        self._set_aside = 0
        # The page counts at which a sequence's prompt ends, or parts from another's.
        self._partings: WeakKeyDictionary[Sequence, set[int]] = WeakKeyDictionary()

    @property
    def used(self) -> int:
        """With a spare page for each sequence, which saves a newcomer from preemption."""
        return min(self.total, self._set_aside + self.pool.loading + len(self._holdings))

    def parts(self, pages: int) -> range:
        return range(self._first_seen(pages * PAGE_TOKENS), pages)

    def restorable(self, sequence: Sequence, pages: int) -> int:
        while True:
            first = self._first_seen(pages * PAGE_TOKENS)
            found = first + len(self.pool.find_run(sequence.keys[first:pages]))
            if found == pages:
                return pages
            pages = found  # every prefix in between needs the missing page too

    def needs(self, sequence: Sequence, pages: int) -> int:
        lacking = pages_for(sequence.computable) - self._first_seen(pages * PAGE_TOKENS)
        return min(self.total, min(lacking, self._most) + 1)

    def admit(self, sequence: Sequence, pages: int, found: int) -> None:
        first = self._first_seen(pages * PAGE_TOKENS)
        held = self._holdings[sequence] = _Holding(first, keyed=pages, entered=first)
        held.pages = self.pool.find_run(sequence.keys[first:pages])
        self.pool.share(held.pages)
        self._set_aside_for(held, len(sequence.pages))
        self._partings.setdefault(sequence, set()).update((pages, found, prompt_pages(sequence)))

    def grow(self, sequence: Sequence, pages: int) -> bool:
        held = self._holdings[sequence]
        more = min(pages - held.first, self._most) - held.set_aside
        if fits := self._set_aside + self.pool.loading + more <= self.total:
            self._set_aside_for(held, pages)
        return fits

    def expect(self, producer: Sequence, pages: int) -> None:
        self._partings.setdefault(producer, set()).add(pages)

    def lay_out(self, step: PlannedStep) -> list[Entries]:
        laid_out = []
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            held, end = self._holdings[sequence], span.start + len(span.tokens)
            if end > held.entered * PAGE_TOKENS:
                held.pages += self.pool.take(pages_for(end) - held.first - len(held.pages))
                laid_out.append(
                    Entries(span.slot, held.entered, held.pages[held.entered - held.first :])
                )
                held.entered = pages_for(end)
        return laid_out

    def commit(self, step: PlannedStep) -> None:
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            if (held := self._holdings.get(sequence)) is None:
                continue
            if sequence.published > held.keyed * PAGE_TOKENS:
                self._key(sequence, held)
            next_start = min(span.start + len(span.tokens), len(sequence.tokens) - 1)
            if (behind := self._first_seen(next_start) - held.first) > 0:
                wanted = list(map(self.parts, self._partings[sequence]))
                for index, page in enumerate(held.pages[:behind], held.first):
                    self.pool.release((page,), any(index in parts for parts in wanted))
                del held.pages[:behind]
                held.first += behind
                self._set_aside_for(held, len(sequence.pages))

    def release(self, sequence: Sequence) -> None:
        held = self._holdings.pop(sequence)
        self._key(sequence, held)
        self.pool.release(held.pages)
        self._set_aside -= held.set_aside

    def abandon(self) -> None:
        """Only committed pages have keys, so there is nothing to take back."""

    def _first_seen(self, position: int) -> int:
        """The page of the first key in that position's window."""
        return max(position - self._window + 1, 0) // PAGE_TOKENS

    def _set_aside_for(self, held: _Holding, pages: int) -> None:
        count = min(pages - held.first, self._most)
        self._set_aside += count - held.set_aside
        held.set_aside = count

    def _key(self, sequence: Sequence, held: _Holding) -> None:
        first, held.keyed = max(held.keyed, held.first), sequence.published // PAGE_TOKENS
        for index in range(first, held.keyed) if self._reuses_prefixes else ():
            self.pool.set_key(held.pages[index - held.first], sequence.keys[index])
