"""Brings a waiting sequence's prefix back to the device, where it is then found like any other."""

from collections import Counter, abc
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, takewhile
from weakref import WeakKeyDictionary

from pelton_engine.core.cache.group import Kind
from pelton_engine.core.cache.prefix import page_keys
from pelton_engine.core.cache.tiers.ledgers import DiskLedger, HostLedger, Ledger
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence

_WORTH_LOADING = 4  # pages; fewer are computed sooner


@dataclass(slots=True)
class _Search:
    """For one sequence, until it is admitted."""

    on_disk: dict[int, set[bytes]] = field(default_factory=dict)  # by kind, once asked for
    copies: int = 0  # that it waits for
    held: list[list[int]] = field(default_factory=list)  # by kind, until those are done
    loaded: Counter[Ledger] = field(default_factory=Counter)  # full pages


class Loads:
    def __init__(
        self, kinds: abc.Sequence[Kind], host: HostLedger | None, disk: DiskLedger | None
    ) -> None:
        self._kinds, self._host, self._disk = kinds, host, disk
        self._searches: WeakKeyDictionary[Sequence, _Search] = WeakKeyDictionary()
        self._loading: set[tuple[int, bytes]] = set()  # each one's kind and key

    def held_pages(self, sequence: Sequence) -> int:
        """How many of its first full pages a load holds."""
        search = self._searches.get(sequence)
        return len(search.held[0]) if search and search.held else 0

    def bring(self, sequence: Sequence, pages: int, found: int) -> bool:
        """Whether it should wait for more than the `pages` that the device can restore.

        The device must have room for the sequence. It has `found` full pages of it.
        """
        if not (self._host or self._disk):
            return False
        search = self._searches.get(sequence) or _Search()
        if search.copies:
            return True
        least, most = pages + _WORTH_LOADING, sequence.reusable // PAGE_TOKENS
        if most < least or sequence.awaits_all_scores:  # a tier keeps no scores
            return False
        if found == pages and not (self._disk or self._is_on_host(0, sequence.keys[found])):
            return False
        self._searches[sequence] = search
        if self._asks_disk(search, 0, page_keys(sequence, found, most)):
            return True
        run = takewhile(partial(self._has, search, 0), page_keys(sequence, found, most))
        if (longest := found + sum(1 for _ in run)) < least:
            return False
        keys = sequence.keys[:longest]
        if any(self._asks_disk(search, kind, keys) for kind in range(1, len(self._kinds))):
            return True
        if (longest := self._agree(search, keys)) < least:
            return False
        return self._load(search, [[keys[at] for at in k.parts(longest)] for k in self._kinds])

    def admit(self, sequence: Sequence, pages: int) -> int:
        """Credits the tiers with their part of its hit, and returns the device's, in pages."""
        search = self._searches.pop(sequence, None)
        for ledger, loaded in search.loaded.items() if search else ():
            ledger.hit_tokens += min(loaded, pages) * PAGE_TOKENS
            pages -= min(loaded, pages)
        return pages

    def _has(self, search: _Search, kind: int, key: bytes) -> bool:
        return self._is_in_memory(kind, key) or key in self._on_disk(search, kind)

    def _is_in_memory(self, kind: int, key: bytes) -> bool:
        return self._kinds[kind].pool.has(key) or self._is_on_host(kind, key)

    def _is_on_host(self, kind: int, key: bytes) -> bool:
        return self._host is not None and self._host.pools[kind].has(key)

    def _on_disk(self, search: _Search, kind: int) -> abc.Set[bytes]:
        is_readable = self._disk and not self._disk.is_stuck
        return search.on_disk.get(kind, frozenset()) if is_readable else frozenset()

    def _asks_disk(self, search: _Search, kind: int, keys: abc.Iterable[bytes]) -> bool:
        if not self._disk or self._disk.is_stuck or kind in search.on_disk:
            return False
        found = search.on_disk[kind] = set()
        if lacking := list(filterfalse(partial(self._is_in_memory, kind), keys)):
            search.copies += 1
            self._disk.find(kind, lacking, found, lambda _: self._count_done(search))
        return bool(lacking)

    def _agree(self, search: _Search, keys: list[bytes]) -> int:
        """The longest prefix of these for which every group has its parts somewhere."""
        pages, agreed = len(keys), -1
        while agreed != pages:
            agreed = pages
            for index, kind in enumerate(self._kinds[1:], 1):
                parts = kind.parts(pages)
                pages = next((at for at in parts if not self._has(search, index, keys[at])), pages)
        return pages

    def _load(self, search: _Search, needed: list[list[bytes]]) -> bool:
        pools = [kind.pool for kind in self._kinds]
        lacking = [list(filterfalse(p.has, keys)) for p, keys in zip(pools, needed, strict=True)]
        named = {(kind, key) for kind, keys in enumerate(lacking) for key in keys}
        if not named or not named.isdisjoint(self._loading):
            return bool(named)
        self._loading |= named
        for kind, (pool, keys) in enumerate(zip(pools, needed, strict=True)):
            units = {key: unit for key in keys if (unit := pool.find(key)) is not None}
            pool.share(list(units.values()))
            units.update(zip(lacking[kind], pool.take(len(lacking[kind])), strict=True))
            pool.loading += len(keys)
            search.held.append([units[key] for key in keys])
            on_host = partial(self._is_on_host, kind)
            for ledger, pick in ((self._host, filter), (self._disk, filterfalse)):
                if ledger and (own := list(pick(on_host, lacking[kind]))):
                    search.copies += 1
                    into = [units[key] for key in own]
                    keep = partial(self._keep, search, ledger, kind, into, own)
                    ledger.restore(kind, into, own, keep)
        return True

    def _keep(
        self,
        search: _Search,
        ledger: Ledger,
        kind: int,
        units: list[int],
        keys: list[bytes],
        done: abc.Sequence[bool],
    ) -> None:
        for unit, key, is_loaded in zip(units, keys, done, strict=True):
            self._loading.remove((kind, key))
            if is_loaded:
                self._kinds[kind].pool.set_key(unit, key)
            else:
                search.on_disk.get(kind, set()).discard(key)
        if not kind:
            search.loaded[ledger] += sum(done)
        self._count_done(search)

    def _count_done(self, search: _Search) -> None:
        search.copies -= 1
        if not search.copies:
            for kind, units in zip(self._kinds, search.held, strict=False):
                kind.pool.loading -= len(units)
                kind.pool.release(units)
            search.held = []
