"""Chooses when units of the device are copied to a lower tier."""

from pelton_engine.core.cache.pool import Changes, PagePool
from pelton_engine.core.cache.tiers.ledgers import Ledger

_COPY_BYTES = 1 << 28  # at most, so that a long backlog becomes usable piece by piece
_WALKS = 8  # of the next victims, while the pool turns over by that many


class Outbox:
    """Of one kind, for one tier. No eviction waits for a copy, so units are stored ahead of it.

    In a crowded pool that means at once, since what is released is soon taken.
    """

    def __init__(self, kind: int, pool: PagePool, ledger: Ledger, unit_bytes: int) -> None:
        self.kind, self._pool, self._ledger = kind, pool, ledger
        self._lead = ledger.lead(kind)
        self._most = max(1, _COPY_BYTES // max(1, unit_bytes))
        self._unoffered: dict[int, None] = {}  # since their last use
        self._turnover = 0

    def send(self, changes: Changes) -> None:
        # A group's unit may turn out to be spare, which is known only once it is released.
        used = changes.released if self.kind else [*reversed(changes.keyed), *changes.released]
        self._unoffered |= dict.fromkeys(used)
        self._turnover += len(used) + len(changes.evicted)
        due = [(unit, key) for unit in self._take_due() if (key := self._pool.key_of(unit))]
        for first in range(0, len(due), self._most):
            units, keys = zip(*due[first : first + self._most], strict=True)
            self._ledger.store(self.kind, list(units), list(keys))

    def _take_due(self) -> list[int]:
        unoffered = self._unoffered
        if self._pool.available < self._lead:
            self._unoffered = {}
            return list(unoffered)
        if self._turnover * _WALKS < self._lead:
            return []
        self._turnover = 0
        due = list(filter(unoffered.__contains__, self._pool.next_victims(int(self._lead))))
        for unit in due:
            del unoffered[unit]
        return due
