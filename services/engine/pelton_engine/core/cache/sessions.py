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
_EVEN = 3  # how much likelier a return must become as a pause goes on, for turns to count as even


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
                self._let_go(keys)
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

    def _let_go(self, keys: list[bytes]) -> None:
        """Of all that it does not share with other sessions."""
        shared = max((at for at, key in enumerate(keys, 1) if key in self._forks), default=0)
        for pools in self._tiers:
            for pool in pools:
                pool.evict_first(keys[shared:])

    def _are_even(self, pause: int) -> bool:
        """Whether the session that has waited longest in the cache is due sooner than a new one."""
        stamps = [pool.oldest_stamp for pool in self._tiers[-1] if pool.evictions]
        if not stamps or (age := self._now - max(stamps)) > pause:
            return False
        early, late = self._return_rate(0, age), self._return_rate(age, pause + 1)
        return late > _EVEN * early

    def _return_rate(self, first: int, end: int) -> float:
        """Of sessions while they have paused for at least `first` turns, and less than `end`."""
        returns = waited = 0
        for turn in self._turns.values():
            pause = self._now - turn.ended if turn.pause is None else turn.pause
            returns += turn.pause is not None and first <= pause < end
            waited += max(0, min(pause + 1, end) - first)
        return returns / max(waited, 1)


def _remember(recent: dict[bytes, T], key: bytes, value: T) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
