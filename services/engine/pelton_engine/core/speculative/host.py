"""The drafts that need no model: what a grammar forces, and else a copy of earlier tokens."""

from collections.abc import Callable
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.ngram import SEARCHED_TOKENS, Copier

# By a request's ID and a position: the tokens that its grammar is known to force from there.
ForcedTokens = Callable[[int, int], list[int]]

_SEARCHES_PER_STEP = 8  # of short sequences; long ones are fewer


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that it is right up to each token


class HostDrafter(Protocol):
    def drafts(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        """Of what follows their known tokens, for those that it has any for."""


class CopyingDrafter:
    """Sequences take turns to search for a copy, so a step's time for that is bounded."""

    def __init__(self, forced: ForcedTokens) -> None:
        self._forced = forced
        self._copiers: WeakKeyDictionary[Sequence, Copier] = WeakKeyDictionary()
        self._copying: set[int] = set()  # by request ID; they need not wait for their turn
        self._turn = 0

    def drafts(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        drafts, searching, copying = {}, self._take_turns(sequences), self._copying
        self._copying = set()
        for sequence in sequences:
            request = sequence.request
            if request.constraint and (forced := self._forced(request.id, len(sequence.tokens))):
                drafts[sequence] = Draft(forced[:MAX_DRAFTS], [1.0] * len(forced[:MAX_DRAFTS]))
            elif (request.id in copying or sequence in searching) and (
                copy := self._copy(sequence)
            ):
                drafts[sequence] = copy
        return drafts

    def _take_turns(self, sequences: list[Sequence]) -> list[Sequence]:
        searching, allowance = [], SEARCHED_TOKENS
        for _ in range(min(_SEARCHES_PER_STEP, len(sequences))):
            self._turn = (self._turn + 1) % len(sequences)
            searching.append(sequences[self._turn])
            allowance -= len(searching[-1].tokens)
            if allowance <= 0:
                break
        return searching

    def _copy(self, sequence: Sequence) -> Draft | None:
        if (copier := self._copiers.get(sequence)) is None:
            copier = self._copiers[sequence] = Copier(sequence)
        copier.catch_up(sequence)
        if copier.is_copying:
            self._copying.add(sequence.request.id)
        chances = copier.chances()
        return Draft(copier.draft(), chances) if chances else None
