"""The one ledger of KV pages. No operation looks at more pages than it is given or returns."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pelton_engine.core.plan import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is held by sequences, or idle with a key to find it by, or free."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so that untouched memory stays so
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._key_of: list[bytes | None] = [None] * total
        self._page_of: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def used(self) -> int:
        return self.total - self.available

    def take(self, count: int) -> list[int]:
        """Hands out `count` of the available pages, evicting only once none is free."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def share(self, pages: Sequence[int]) -> None:
        """Adds a holder to pages that were found."""
        for page in pages:
            if not self._holders[page]:
                del self._idle[page]
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives the pages that continue it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if self._key_of[page] is None:
                self._free.append(page)
            else:
                self._idle[page] = None

    def evict_first(self, page: int) -> None:
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(map(self._idle.__contains__, pages))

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
        if (twin := self._page_of.get(key, page)) in self._idle:
            del self._idle[twin], self._page_of[key]
            self._key_of[twin] = None
            self._free.append(twin)
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        key, self._key_of[page] = self._key_of[page], None
        assert key is not None
        del self._page_of[key]
        return page
