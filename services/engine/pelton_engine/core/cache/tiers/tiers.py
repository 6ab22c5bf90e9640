"""The device's pools and the tiers below them. Each tier copies to and from the device alone."""

from collections import abc

from pelton_engine.core.cache.group import Kind
from pelton_engine.core.cache.pool import Changes
from pelton_engine.core.cache.tiers.ledgers import DiskLedger, HostLedger, pools_load
from pelton_engine.core.cache.tiers.loads import Loads
from pelton_engine.core.cache.tiers.outbox import Outbox
from pelton_engine.core.copies import DEVICE, Copied, Copies, TierSizes
from pelton_engine.core.output import TierLoad
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence

# Stores are gathered for so many steps, unless so many units have changed.
_STORE_STEPS, _STORE_UNITS = 8, 64


class Tiers:
    def __init__(self, kinds: abc.Sequence[Kind], sizes: TierSizes) -> None:
        self._pools, self._unit_bytes = [kind.pool for kind in kinds], sizes.unit_bytes
        units = sum(pool.total for pool in self._pools)
        host = HostLedger(sizes) if sizes.host_units else None
        self._disk = DiskLedger(sizes, most_storing=2 * units) if sizes.disk_bytes else None
        self._ledgers = [ledger for ledger in (host, self._disk) if ledger]
        self.in_memory = [self._pools, host.pools] if host else [self._pools]
        self.loads = Loads(kinds, host, self._disk)
        self._outboxes = [
            Outbox(kind, pool, ledger, sizes.unit_bytes[kind])
            for ledger in self._ledgers
            for kind, pool in enumerate(self._pools)
        ]
        self._changes = [Changes() for _ in kinds] if self._ledgers else []
        for pool, changes in zip(self._pools, self._changes, strict=False):
            pool.changes = changes
        self._withdrawn: list[list[int]] = [[] for _ in kinds]
        self._hit_tokens = self._steps = 0

    @property
    def is_copying(self) -> bool:
        return any(ledger.is_busy for ledger in self._ledgers)

    @property
    def is_saving(self) -> bool:
        """Whether the disk has yet to get all that it will."""
        return self._disk is not None and bool(self._disk.storing or self._count_changes())

    @property
    def load(self) -> list[TierLoad]:
        device = pools_load(DEVICE, self._pools, self._unit_bytes, self._hit_tokens)
        return [device, *(ledger.load for ledger in self._ledgers)]

    def admit(self, sequence: Sequence, pages: int) -> None:
        self._hit_tokens += self.loads.admit(sequence, pages) * PAGE_TOKENS

    def finish(self, finished: abc.Iterable[Copied]) -> None:
        for copied in finished:
            for ledger in self._ledgers:
                ledger.finish(copied)
        for copy in self._disk.give_up() if self._disk else ():
            self._withdrawn[copy.kind] += copy.units

    def copies(self, is_idle: bool) -> Copies | None:
        """Call this after each plan."""
        withdrawn, self._withdrawn = self._withdrawn, [[] for _ in self._pools]
        is_storing = any(ledger.storing for ledger in self._ledgers)
        for units, changes in zip(withdrawn, self._changes, strict=False):
            if is_storing:
                units += changes.evicted
        self._steps += 1
        if is_idle or self._steps >= _STORE_STEPS:
            self._store()
        elif self._count_changes() >= _STORE_UNITS:  # next time: the device may await this plan
            self._steps = _STORE_STEPS
        for changes in self._changes:
            changes.evicted.clear()
        started = [copy for ledger in self._ledgers for copy in ledger.unsent]
        for ledger in self._ledgers:
            ledger.unsent.clear()
        return Copies(withdrawn, started) if started or any(withdrawn) else None

    def clear(self) -> None:
        """Of what is in memory. The copier must have been stopped."""
        for ledger in self._ledgers:
            ledger.clear()
        for pool in self._pools:
            pool.clear()

    def _count_changes(self) -> int:
        return sum(len(changes.keyed) + len(changes.released) for changes in self._changes)

    def _store(self) -> None:
        self._steps = 0
        for outbox in self._outboxes:
            outbox.send(self._changes[outbox.kind])
        for changes in self._changes:
            changes.keyed.clear()
            changes.released.clear()
