"""All that is kept of sequences: the full pages, and the cache groups beside them.

The full pages hash the prefixes, and are the only ones to grow with a sequence. The scheduler
talks to this alone, and never learns which groups or tiers there are.
"""

from typing import NamedTuple

from pelton_engine.core.cache.group import Kind, Wait
from pelton_engine.core.cache.misses import MissLog
from pelton_engine.core.cache.pool import PagePool, pages_for
from pelton_engine.core.cache.prefix import PrefixCache
from pelton_engine.core.cache.scores import ScoreCache
from pelton_engine.core.cache.sessions import Sessions
from pelton_engine.core.cache.tiers.tiers import Tiers
from pelton_engine.core.plan import PAGE_TOKENS, Capacity
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep

_SCORED_PAGE_WORK = 64  # reporting a page's scores takes as long as sharing so many pages


class Hit(NamedTuple):
    pages: list[int]  # of the prefix that every group can restore
    found: int  # how many the full pages had
    work: int  # the time that taking it takes, in pages shared


class Cache:
    def __init__(self, capacity: Capacity, reuses_prefixes: bool) -> None:
        self.pool = PagePool(capacity.pages)
        self._groups = [size.open(capacity, reuses_prefixes) for size in capacity.groups]
        self._prefixes = PrefixCache(self.pool, reuses_prefixes)
        self._scores = ScoreCache(self.pool)
        self._misses = MissLog(capacity.pages) if reuses_prefixes else None
        kinds: list[Kind] = [self._prefixes, *self._groups]
        self.tiers = Tiers(kinds, capacity.tiers)
        self._sessions = Sessions(kinds, self.tiers.in_memory)
        self.publish, self.pass_on_scores = self._prefixes.publish, self._scores.pass_on
        self.end = self._sessions.end

    @property
    def used_pages(self) -> int:
        """Of the fullest pool, on the scale of the full pages."""
        used = self.pool.used
        for group in self._groups:
            used = max(used, -(-group.used * self.pool.total // group.total))
        return used

    def match(self, sequence: Sequence, ahead: Sequence | None = None) -> Hit | Wait:
        """The prefix that a waiting sequence can reuse, unless more of it is being computed."""
        if isinstance(pages := self._prefixes.match(sequence, ahead), Wait):
            return pages
        if isinstance(found := self._scores.restorable(sequence, len(pages)), Wait):
            return found
        work, agreed = len(pages), -1
        del pages[found:]
        while agreed != len(pages):  # a group may lack the shorter prefix that another settles on
            agreed = len(pages)
            for group in self._groups:
                if isinstance(restorable := group.restorable(sequence, len(pages)), Wait):
                    return restorable
                del pages[restorable:]
        if sequence.awaits_all_scores:
            work += len(pages) * _SCORED_PAGE_WORK
        return Hit(pages, found, work)

    def is_loading(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether a longer prefix is on its way from a lower tier. There must be room for it."""
        return self.tiers.loads.bring(sequence, len(hit.pages), hit.found)

    def is_resident(self, sequence: Sequence) -> bool:
        """Whether most of its prompt is in pages that the next admission might evict."""
        hit = self.match(sequence)
        idle = self.pool.count_idle(hit.pages) if isinstance(hit, Hit) else 0
        return 2 * idle * PAGE_TOKENS > len(sequence.tokens)

    def await_prefix(self, sequence: Sequence, producer: Sequence) -> int:
        """Returns how many of the producer's pages the sequence can reuse once they are there."""
        most = min(sequence.reusable, producer.computable) // PAGE_TOKENS
        pages = sequence.common_pages(producer, 0, most)
        for group in self._groups:
            group.expect(producer, pages)
        return pages

    def room(self, running: int) -> list[int]:
        """In each pool. A page kept for each running sequence saves a newcomer from preemption."""
        return [self.pool.available - running, *(each.total - each.used for each in self._groups)]

    def take_room(self, room: list[int], sequence: Sequence, hit: Hit) -> bool:
        """Takes what admitting it would out of `room`. Returns whether there was enough."""
        pages = len(hit.pages)
        room[0] -= pages_for(sequence.computable) - pages + self.pool.count_idle(hit.pages)
        room[0] += max(0, self.tiers.loads.held_pages(sequence) - pages)
        for index, group in enumerate(self._groups, 1):
            room[index] -= group.needs(sequence, pages)
        fits = min(room) >= 0
        room[0] -= 1  # it would then be running too
        return fits

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        """Gives it the pages for its whole prompt."""
        pages = len(hit.pages)
        if self._misses and not sequence.started:
            sequence.costs.miss = self._misses.explain(sequence, hit.found, pages)
        self.pool.share(hit.pages)
        self._scores.admit(sequence, pages)
        sequence.pages = hit.pages + self.pool.take(pages_for(sequence.computable) - pages)
        sequence.computed = sequence.published = pages * PAGE_TOKENS
        self.publish(sequence, sequence.computed)
        for group in self._groups:
            group.admit(sequence, pages, hit.found)
        self.tiers.admit(sequence, pages)
        if not sequence.started:
            self._sessions.start(sequence, hit.found, pages)

    def grow(self, sequence: Sequence, length: int) -> list[int] | None:
        """Gives it the pages for `length` positions, and returns the new ones. None: no room."""
        if (count := pages_for(length) - len(sequence.pages)) <= 0:
            return []
        if count > self.pool.available:
            return None
        if not all(group.grow(sequence, pages_for(length)) for group in self._groups):
            return None
        pages = self.pool.take(count)
        sequence.pages += pages
        return pages

    def lay_out(self, step: PlannedStep) -> list[object]:
        return [group.lay_out(step) for group in self._groups]

    def commit(self, step: PlannedStep) -> None:
        for group in self._groups:
            group.commit(step)

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        if self._misses:
            self._misses.remember(sequence)
        self._scores.release(sequence)
        self._prefixes.drop_claim(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []

    def abandon(self) -> None:
        for group in self._groups:
            group.abandon()

    def clear(self) -> None:
        """Forgets every prefix in memory. Nothing may run, and the copier must have stopped."""
        self.tiers.clear()
        self._scores.clear()
        self._misses = self._misses and MissLog(self.pool.total)
