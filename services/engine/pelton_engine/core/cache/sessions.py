"""Evicts by what sessions do. A request is a session's next turn if it extends an earlier prompt.

Least recently used suits sessions that tend to return soon or never. If they take turns evenly and
do not all fit, it drops each just before it returns. Then it pays to keep the same few, and to let
the others go at once. Time is counted in turns that have ended.
"""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from pelton_engine.core.cache.group import Kind, prompt_pages
from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence

T = TypeVar("T")

_REMEMBERED = 1024  # turns, and points at which sessions part
_SHORTEST = 4  # pages of a prompt that is worth remembering
_ALIKE = 2  # pauses are alike within this factor
_UNEVEN_SHARE = 0.1  # of pauses: the most that may be unlike, if turns are to count as even
_OVERDUE = 1.25  # times the usual pause


@dataclass(slots=True)
class _Turn:
    ended: int
    prompt_pages: int
    reply_keys: list[bytes]
    has_twins: bool  # others had the same prompt, and may each go on
    pause: int | None = None  # until the next turn started


class _Start(NamedTuple):
    at: int
    found: int  # full pages
    restored: int


class Sessions:
    def __init__(
        self, kinds: abc.Sequence[Kind], tiers: abc.Sequence[abc.Sequence[PagePool]]
    ) -> None:
        """`tiers` are those in memory, the device first. Each has a pool for each of `kinds`."""
        self._kinds, self._tiers = kinds, tiers
        self._now = 0
        self._starts: WeakKeyDictionary[Sequence, _Start] = WeakKeyDictionary()
        self._turns: dict[bytes, _Turn] = {}  # by the key at the end of the prompt
        self._forks: dict[bytes, None] = {}  # the last keys that sessions had in common

    def start(self, sequence: Sequence, found: int, restored: int) -> None:
        self._starts[sequence] = _Start(self._now, found, restored)

    def end(self, sequence: Sequence) -> None:
        """Its pages have been released."""
        pages, keys = prompt_pages(sequence), sequence.keys[: sequence.published // PAGE_TOKENS]
        if not _SHORTEST <= pages <= len(keys):
            return
        start, own_key = self._starts.pop(sequence), keys[pages - 1]
        earlier = filter(None, map(self._turns.get, reversed(keys[: pages - 1])))
        previous = next(earlier, None)
        if previous and previous.pause is None and previous.ended <= start.at:
            previous.pause = start.at - previous.ended
            if not previous.has_twins:
                self._supersede(previous, keys, pages)
            if start.restored < previous.prompt_pages and self._are_even(previous.pause):
                self._let_go(keys, previous.pause)
        elif 0 < start.found < pages:
            _remember(self._forks, keys[start.found - 1], None)
        turn = _Turn(self._now + 1, pages, keys[pages:], has_twins=own_key in self._turns)
        _remember(self._turns, own_key, turn)
        self._now += 1
        for pools in self._tiers:
            for pool in pools:
                pool.now = self._now

    def _supersede(self, previous: _Turn, keys: list[bytes], pages: int) -> None:
        """The session will never again go on from the end of its previous prompt or reply."""
        for index, kind in enumerate(self._kinds[1:], 1):
            first, needed = kind.parts(previous.prompt_pages).start, kind.parts(pages).start
            stale = {*keys[first:needed], *previous.reply_keys}.difference(keys[needed:])
            for pools in self._tiers:
                pools[index].evict_first(sorted(stale))

    def _are_even(self, pause: int) -> bool:
        """Whether nearly all pauses are much like this one."""
        pauses = [turn.pause for turn in self._turns.values() if turn.pause is not None]
        unlike = sum(not pause < _ALIKE * each < _ALIKE**2 * pause for each in pauses)
        return unlike <= _UNEVEN_SHARE * len(pauses)

    def _let_go(self, keys: list[bytes], pause: int) -> None:
        """Of all that it shares with no other session, unless the overdue leave it room to stay."""
        shared = max((at for at, key in enumerate(keys, 1) if key in self._forks), default=0)
        overdue = self._now - int(_OVERDUE * pause)
        own = [len(kind.parts(len(keys) - shared)) for kind in self._kinds]
        if all(
            len(pool.released_before(overdue, units)) == units
            for pool, units in zip(self._tiers[-1], own, strict=True)
            if pool.evictions
        ):
            return
        for pools in self._tiers:
            for pool, units in zip(pools, own, strict=True):
                pool.evict_first([*keys[shared:], *pool.released_before(overdue, units)])


def _remember(recent: dict[bytes, T], key: bytes, value: T) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
