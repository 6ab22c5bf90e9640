"""The one ledger of KV pages. No operation looks at more pages than it is given or returns."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile

from pelton_engine.core.plan import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class Changes:
    """What the tiers below a pool have yet to hear."""

    keyed: list[int] = field(default_factory=list)
    released: list[int] = field(default_factory=list)  # as wanted
    evicted: list[int] = field(default_factory=list)


class PagePool:
    """A page is held, or free, or idle with a key to find it by.

    An idle page is wanted or spare. The wanted go least recently used first. The spare go before
    them, except for the last `kept_spare`.
    """

    def __init__(self, total: int, kept_spare: int = 0) -> None:
        self.total = total
        self.now = 0  # what a page is stamped with when it is released
        self.evictions = 0
        self.loading = 0  # of the held pages, those that a load from a lower tier holds
        self.changes: Changes | None = None
        self._kept_spare = kept_spare
        self._holders = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so that untouched memory stays so
        self._wanted: OrderedDict[int, int] = OrderedDict()  # each one's stamp
        self._spare: OrderedDict[int, int] = OrderedDict()
        self._key_of: list[bytes | None] = [None] * total
        self._page_of: dict[bytes, int] = {}
        self.has, self.key_of = self._page_of.__contains__, self._key_of.__getitem__

    @property
    def available(self) -> int:
        return len(self._free) + len(self._wanted) + len(self._spare)

    @property
    def used(self) -> int:
        return self.total - self.available

    @property
    def filled(self) -> int:
        return self.total - len(self._free)

    @property
    def cheap(self) -> int:
        """How many may be taken for spare content, which evicts the wanted only up to its share."""
        beyond = len(self._spare) - self._kept_spare
        return min(self.available, len(self._free) + max(beyond, self._kept_spare > 0))

    def take(self, count: int) -> list[int]:
        """Hands out `count` of the available pages, evicting only once none is free."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def share(self, pages: Sequence[int]) -> None:
        """Adds a holder to pages that were found."""
        for page in pages:
            if not self._holders[page] and self._wanted.pop(page, None) is None:
                del self._spare[page]
            self._holders[page] += 1

    def release(self, pages: Sequence[int], are_wanted: bool = True) -> None:
        idle, now = self._wanted if are_wanted else self._spare, self.now
        # Backwards, so that a prefix outlives the pages that continue it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if self._key_of[page] is None:
                self._free.append(page)
            else:
                idle[page] = now
        if self.changes and are_wanted:
            self.changes.released += reversed(pages)

    def evict_first(self, keys: Iterable[bytes]) -> None:
        """Makes the idle pages among these spare. The last of them goes first."""
        for page in map(self._page_of.get, keys):
            if page is not None and not self._holders[page]:
                self._spare[page] = self._wanted.pop(page, self.now)
                self._spare.move_to_end(page, last=False)

    def released_before(self, stamp: int, most: int) -> list[bytes]:
        """The keys of the oldest wanted pages."""
        old = takewhile(lambda page: self._wanted[page] < stamp, islice(self._wanted, most))
        return list(filter(None, map(self.key_of, old)))

    def count_idle(self, pages: Sequence[int]) -> int:
        return list(map(self._holders.__getitem__, pages)).count(0)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def find_run(self, keys: Iterable[bytes]) -> list[int]:
        """The pages with these keys, up to the first that there is none for."""
        pages: list[int] = []
        with suppress(KeyError):
            pages.extend(map(self._page_of.__getitem__, keys))  # it keeps what it got so far
        return pages

    def set_key(self, page: int, key: bytes) -> None:
        """Makes a held page findable, unless another held one with the same content already is.

        An idle twin gives way, or its eviction would cut off every page that follows this one.
        """
        if not self._holders[twin := self._page_of.get(key, page)]:
            self._discard(twin)
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key
            if self.changes:
                self.changes.keyed.append(page)

    def shrink(self) -> None:
        """Gives up the free pages for good."""
        self.total -= len(self._free)
        self._free.clear()

    def clear(self) -> None:
        """Frees every idle page."""
        for page in [*self._wanted, *self._spare]:
            self._discard(page)

    def _discard(self, page: int) -> None:
        if self._wanted.pop(page, None) is None:
            del self._spare[page]
        self._free.append(self._forget(page))

    def _evict(self) -> int:
        takes_spare = len(self._spare) > self._kept_spare or not self._wanted
        self.evictions += 1
        return self._forget((self._spare if takes_spare else self._wanted).popitem(last=False)[0])

    def _forget(self, page: int) -> int:
        key, self._key_of[page] = self._key_of[page], None
        assert key is not None
        del self._page_of[key]
        if self.changes:
            self.changes.evicted.append(page)
        return page
