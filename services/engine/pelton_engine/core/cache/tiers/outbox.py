"""Chooses when units of the device are copied to a lower tier."""

from collections import OrderedDict

from pelton_engine.core.cache.pool import Changes, PagePool
from pelton_engine.core.cache.tiers.ledgers import Ledger

_COPY_BYTES = 1 << 28  # at most, so that a long backlog becomes usable piece by piece
_GATHERED = 16  # one part in so many of the lead falls due before any is sent


class Outbox:
    """Of one kind, for one tier. No eviction waits for a copy, so units are stored ahead of it.

    In a crowded pool that means at once, since what is released is soon taken.
    """

    def __init__(self, kind: int, pool: PagePool, ledger: Ledger, unit_bytes: int) -> None:
        self.kind, self._pool, self._ledger = kind, pool, ledger
        self._lead = ledger.lead(kind)
        self._most = max(1, _COPY_BYTES // max(1, unit_bytes))
        # Neither has been offered to the tier since. Some may have been taken again.
        self._keyed: dict[int, None] = {}
        self._released: OrderedDict[int, None] = OrderedDict()  # in the order of eviction

    def send(self, changes: Changes) -> None:
        if not self.kind:  # a group's unit may turn out to be spare
            self._keyed |= dict.fromkeys(reversed(changes.keyed))
        for unit in changes.released:
            self._keyed.pop(unit, None)
            self._released[unit] = None
            self._released.move_to_end(unit)
        due = [(unit, key) for unit in self._take_due() if (key := self._pool.key_of(unit))]
        for first in range(0, len(due), self._most):
            units, keys = zip(*due[first : first + self._most], strict=True)
            self._ledger.store(self.kind, list(units), list(keys))

    def _take_due(self) -> list[int]:
        keyed, released, available = self._keyed, self._released, self._pool.available
        if available < self._lead:
            self._keyed, self._released = {}, OrderedDict()
            return [*keyed, *released]
        count = int(self._lead) - (available - len(released))
        if count * _GATHERED < self._lead:
            return []
        return [released.popitem(last=False)[0] for _ in range(count)]
