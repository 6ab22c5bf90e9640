"""The cache group of recurrent layers: a state for each running sequence, and snapshots of it.

A position cannot be applied to a state twice, yet a late mask, a rejected draft or a discarded
step takes a sequence back as far as its last known token. So a stored state only ever stands at
a page boundary before that token. The runner keeps the few positions since then apart, where they
can be written again, and each step applies them afresh.

A snapshot is such a state, found by the key of the page that it follows.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pelton_engine.core.cache.group import SPARE_SHARE, Wait, prompt_pages
from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.plan import PAGE_TOKENS, Capacity
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep

EMPTY = -1  # in place of a state: that of no tokens
_WAYPOINT_PAGES = 64  # between the snapshots of a prompt that no other is yet known to share
_WORTH_WAITING_PAGES = 4


class StateSteps(NamedTuple):
    """A span goes on from the state `sources[i]`, which stands at position `bases[i]`."""

    bases: list[int]
    sources: list[int]
    saves: list[tuple[int, int, int]]  # in order: a span's index, a position, the state to write


class StatesSize(NamedTuple):
    states: int

    def open(self, capacity: Capacity, reuses_prefixes: bool) -> "States":
        return States(self.states, reuses_prefixes)


@dataclass(slots=True)
class _Running:
    own: int  # the state that it writes again and again
    source: int  # `own`, once its first span is planned
    pages: int  # that the source stands after


class _Snapshot(NamedTuple):
    state: int
    sequence: Sequence
    pages: int
    is_wanted: bool  # otherwise it is a waypoint, and spare


@dataclass(slots=True)
class _Held:
    """By an uncommitted step."""

    sources: list[int] = field(default_factory=list)
    snapshots: list[_Snapshot] = field(default_factory=list)


class States:
    def __init__(self, total: int, reuses_prefixes: bool) -> None:
        self.total = total
        self._reuses_prefixes = reuses_prefixes
        self.pool = PagePool(total, total // SPARE_SHARE)
        self._running: dict[Sequence, _Running] = {}
        self._uncommitted: deque[_Held] = deque()
        # By key: who will take a snapshot that others may wait for, and after how many pages.
        self._promises: dict[bytes, tuple[Sequence, int]] = {}
        # The page counts at which a sequence's prompt parts from another's.
        self._partings: WeakKeyDictionary[Sequence, set[int]] = WeakKeyDictionary()

    @property
    def used(self) -> int:
        return self.pool.used

    def parts(self, pages: int) -> range:
        return range(max(0, pages - 1), pages)

    def restorable(self, sequence: Sequence, pages: int) -> int | Wait:
        for count in range(pages, 0, -1):
            key = sequence.keys[count - 1]
            if self.pool.find(key) is not None:
                return count
            if key in self._promises and self._promises[key][0].priority <= sequence.priority:
                return Wait(self._promises[key][0])
        return 0

    def needs(self, sequence: Sequence, pages: int) -> int:
        return 1 + self.pool.count_idle(self._snapshot_after(sequence, pages))

    def admit(self, sequence: Sequence, pages: int, found: int) -> None:
        snapshot = self._snapshot_after(sequence, pages)
        self.pool.share(snapshot)
        [own] = self.pool.take(1)
        self._running[sequence] = _Running(own, snapshot[0] if snapshot else EMPTY, pages)
        if found - pages >= _WORTH_WAITING_PAGES:  # an earlier prompt parted from it there
            self._partings.setdefault(sequence, set()).add(found)
            self._promises[sequence.keys[found - 1]] = sequence, found

    def grow(self, sequence: Sequence, pages: int) -> bool:
        return True

    def expect(self, producer: Sequence, pages: int) -> None:
        self._partings.setdefault(producer, set()).add(pages)

    def lay_out(self, step: PlannedStep) -> StateSteps:
        steps, held = StateSteps([], [], []), _Held()
        for index, (sequence, span) in enumerate(zip(step.sequences, step.spans, strict=True)):
            running = self._running[sequence]
            steps.bases.append(running.pages * PAGE_TOKENS)
            steps.sources.append(running.source)
            settled = min(span.start + len(span.tokens), len(sequence.tokens) - 1) // PAGE_TOKENS
            if settled == running.pages and running.source == running.own:
                continue
            for snapshot in self._take_snapshots(sequence, span.start // PAGE_TOKENS, settled):
                steps.saves.append((index, snapshot.pages * PAGE_TOKENS, snapshot.state))
                held.snapshots.append(snapshot)
            steps.saves.append((index, settled * PAGE_TOKENS, running.own))
            if running.source not in (running.own, EMPTY):
                held.sources.append(running.source)
            running.source, running.pages = running.own, settled
        self._uncommitted.append(held)
        return steps

    def commit(self, step: PlannedStep) -> None:
        held = self._uncommitted.popleft()
        self.pool.release(held.sources)
        for state, sequence, pages, is_wanted in held.snapshots:
            self._keep(state, sequence, pages, is_wanted)
        for key, (sequence, pages) in list(self._promises.items()):
            if sequence.published >= pages * PAGE_TOKENS:
                del self._promises[key]

    def release(self, sequence: Sequence) -> None:
        """Its state becomes the snapshot at the end of its reply."""
        running = self._running.pop(sequence)
        self._promises = {key: own for key, own in self._promises.items() if own[0] is not sequence}
        self._keep(running.own, sequence, running.pages, is_wanted=True)

    def abandon(self) -> None:
        for held in self._uncommitted:
            self.pool.release([*held.sources, *(each.state for each in held.snapshots)])
        self._uncommitted.clear()
        for running in self._running.values():
            running.pages = 0  # so that its state gets no key

    def _snapshot_after(self, sequence: Sequence, pages: int) -> list[int]:
        return self.pool.find_run(sequence.keys[pages - 1 : pages]) if pages else []

    def _take_snapshots(self, sequence: Sequence, done: int, settled: int) -> list[_Snapshot]:
        """Those that are due after more than `done` pages and up to `settled`, in order."""
        if not self._reuses_prefixes or settled <= done:
            return []
        prompt_end = prompt_pages(sequence)
        ends = dict.fromkeys([prompt_end, *self._partings.get(sequence, ())])
        wanted = [pages for pages in ends if done < pages <= settled]
        last = min(settled, prompt_end)
        waypoints = range(last - last % _WAYPOINT_PAGES, done, -_WAYPOINT_PAGES)
        due = list(dict.fromkeys([*wanted, *waypoints]))
        states = self.pool.take(min(len(wanted), self.pool.available))
        states += self.pool.take(min(len(due) - len(states), self.pool.cheap))
        taken = sorted(zip(due, states, strict=False))
        return [_Snapshot(state, sequence, pages, pages in wanted) for pages, state in taken]

    def _keep(self, state: int, sequence: Sequence, pages: int, is_wanted: bool) -> None:
        if 0 < pages <= len(sequence.keys):
            self.pool.set_key(state, sequence.keys[pages - 1])
        self.pool.release([state], is_wanted)
