"""What the scheduler knows of the host tier and of the disk tier."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count, filterfalse
from typing import Any, NamedTuple

from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.copies import DISK, HOST, Action, Copied, Copy, TierSizes
from pelton_engine.core.output import TierLoad

OnDone = Callable[[Sequence[bool]], None]

_PATIENCE = 1.0  # seconds that a request waits for the disk, and for each file and byte:
_FILE_SECONDS, _BYTE_SECONDS = 1e-3, 1 / 50e6

_numbers = count()


class _Started(NamedTuple):
    copy: Copy
    on_done: OnDone
    deadline: float


class Ledger(ABC):
    name: str

    def __init__(self, sizes: TierSizes) -> None:
        self.unsent: list[Copy] = []
        self.hit_tokens = 0
        self.storing = 0  # units
        self._unit_bytes = sizes.unit_bytes
        self._started: dict[int, _Started] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._started)

    @property
    @abstractmethod
    def load(self) -> TierLoad: ...

    @abstractmethod
    def lead(self, kind: int) -> float:
        """How many evictions ahead of its own a unit of the device is stored here."""

    @abstractmethod
    def store(self, kind: int, units: list[int], keys: list[bytes]) -> None:
        """Of those that it lacks. All count as just used, and the last will be evicted last."""

    @abstractmethod
    def restore(self, kind: int, units: list[int], keys: list[bytes], on_done: OnDone) -> None: ...

    def finish(self, copied: Copied) -> None:
        if started := self._started.pop(copied.number, None):
            if started.copy.action is Action.STORE:
                self.storing -= len(started.copy.units)
            started.on_done(copied.done)

    def clear(self) -> None:
        """Every copy fails. The copier must have been stopped."""
        self.unsent.clear()
        for number, started in list(self._started.items()):
            Ledger.finish(self, Copied(number, [False] * len(started.copy.places)))

    def _start(
        self,
        action: Action,
        kind: int,
        units: Sequence[int],
        places: Sequence[Any],
        on_done: OnDone,
        deadline: float = math.inf,
    ) -> None:
        copy = Copy(next(_numbers), self.name, action, kind, units, places)
        self._started[copy.number] = _Started(copy, on_done, deadline)
        self.unsent.append(copy)
        if action is Action.STORE:
            self.storing += len(units)


class HostLedger(Ledger):
    """A pool for each kind. A copy holds the places that it reads or writes."""

    name = HOST

    def __init__(self, sizes: TierSizes) -> None:
        super().__init__(sizes)
        self.pools = [PagePool(units) for units in sizes.host_units]
        # With its unit, since a twin may replace that unit, which withdraws the copy.
        self._arriving: list[set[tuple[bytes, int]]] = [set() for _ in self.pools]

    @property
    def load(self) -> TierLoad:
        return pools_load(HOST, self.pools, self._unit_bytes, self.hit_tokens)

    def lead(self, kind: int) -> float:
        """So half of the tier is for what the device no longer has."""
        return self.pools[kind].total // 2

    def store(self, kind: int, units: list[int], keys: list[bytes]) -> None:
        pool, arriving = self.pools[kind], self._arriving[kind]
        places = {key: place for key in keys if (place := pool.find(key)) is not None}
        pool.share(list(places.values()))
        pairs = filterfalse(arriving.__contains__, zip(keys, units, strict=True))
        lacking = {key: unit for key, unit in pairs if key not in places}
        new_keys = list(lacking)[max(0, len(lacking) - pool.available) :]
        new_units, new_places = [lacking[key] for key in new_keys], pool.take(len(new_keys))
        places.update(zip(new_keys, new_places, strict=True))
        arriving.update(zip(new_keys, new_units, strict=True))

        def keep(done: Sequence[bool]) -> None:
            arriving.difference_update(zip(new_keys, new_units, strict=True))
            for key in compress(new_keys, done):
                pool.set_key(places[key], key)
            pool.release([places[key] for key in reversed(keys) if key in places])

        if new_keys:
            self._start(Action.STORE, kind, new_units, new_places, keep)
        else:
            keep(())

    def restore(self, kind: int, units: list[int], keys: list[bytes], on_done: OnDone) -> None:
        pool = self.pools[kind]
        pool.share(places := pool.find_run(keys))

        def let_go(done: Sequence[bool]) -> None:
            pool.release(places)
            on_done(done)

        self._start(Action.LOAD, kind, units, places, let_go)

    def finish(self, copied: Copied) -> None:
        started = self._started.get(copied.number)
        super().finish(copied)
        if started and copied.lacks_memory:
            self.pools[started.copy.kind].shrink()

    def clear(self) -> None:
        super().clear()
        for pool in self.pools:
            pool.clear()


class DiskLedger(Ledger):
    """Others may write to the folder too, so only a search tells what it has."""

    name = DISK

    def __init__(self, sizes: TierSizes, most_storing: int) -> None:
        super().__init__(sizes)
        self._capacity, self._most_storing = sizes.disk_bytes, most_storing
        self._stored_bytes = self._evicted_bytes = 0
        self._overdue: set[int] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._started or self._overdue)

    @property
    def is_stuck(self) -> bool:
        """No request waits for it until it has answered."""
        return bool(self._overdue)

    @property
    def load(self) -> TierLoad:
        counts = (self._stored_bytes, self.hit_tokens, self._evicted_bytes)
        return TierLoad(DISK, self._capacity, *counts)

    def lead(self, kind: int) -> float:
        """At once, since the engine may be killed."""
        return math.inf

    def store(self, kind: int, units: list[int], keys: list[bytes]) -> None:
        if self.storing < self._most_storing:
            self._start(Action.STORE, kind, units, keys, lambda _: None)

    def restore(self, kind: int, units: list[int], keys: list[bytes], on_done: OnDone) -> None:
        seconds = len(keys) * (_FILE_SECONDS + self._unit_bytes[kind] * _BYTE_SECONDS)
        self._start(Action.LOAD, kind, units, keys, on_done, self._deadline(Action.LOAD, seconds))

    def find(self, kind: int, keys: list[bytes], found: set[bytes], on_done: OnDone) -> None:
        deadline = self._deadline(Action.FIND, len(keys) * _FILE_SECONDS)
        self._start(Action.FIND, kind, (), keys, partial(_note, keys, found, on_done), deadline)

    def finish(self, copied: Copied) -> None:
        if copied.number in self._started or copied.number in self._overdue:
            self._stored_bytes, self._evicted_bytes = copied.stored_bytes, copied.evicted_bytes
            self._overdue.discard(copied.number)
            super().finish(copied)

    def give_up(self) -> list[Copy]:
        """Fails the reads that are overdue, and returns them."""
        now = time.monotonic()
        late = [each.copy for each in self._started.values() if each.deadline < now]
        for copy in late:
            self._overdue.add(copy.number)
            super().finish(Copied(copy.number, [False] * len(copy.places)))
        return late

    def clear(self) -> None:
        super().clear()
        self._overdue.clear()

    def _deadline(self, action: Action, seconds: float) -> float:
        """Those of one action are done in turn."""
        ahead = (each.deadline for each in self._started.values() if each.copy.action is action)
        return max([time.monotonic() + _PATIENCE, *ahead]) + seconds


def _note(keys: list[bytes], found: set[bytes], on_done: OnDone, done: Sequence[bool]) -> None:
    found.update(compress(keys, done))
    on_done(done)


def pools_load(
    name: str, pools: Sequence[PagePool], unit_bytes: Sequence[int], hit_tokens: int
) -> TierLoad:
    capacity = stored = evicted = 0
    for pool, size in zip(pools, unit_bytes, strict=False):
        capacity += pool.total * size
        stored += pool.filled * size
        evicted += pool.evictions * size
    return TierLoad(name, capacity, stored, hit_tokens, evicted)
