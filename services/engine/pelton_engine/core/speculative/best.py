"""Chooses, for each sequence and step, where its drafts come from."""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat

from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.ngram import NgramDrafter
from pelton_engine.core.speculative.speculator import Drafter

# By a request's ID and a position: the tokens that its grammar is known to force from there.
ForcedTokens = Callable[[int, int], list[int]]


class BestDrafter:
    """What a grammar forces; else a copy of the caller's prediction; else the chosen drafter's."""

    def __init__(self, chosen: Drafter, forced: ForcedTokens) -> None:
        self.cost = chosen.cost
        self._chosen = chosen
        self._copying = NgramDrafter()
        self._forced = forced

    def chances(self, sequence: Sequence) -> Iterable[float]:
        if forced := self._forced_next(sequence):
            return repeat(1.0, len(forced))
        return self._drafter_for(sequence).chances(sequence)

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {each: self._forced_next(each)[:length] for each, length in lengths.items()}
        unforced = [sequence for sequence, draft in drafts.items() if not draft]
        for drafter in (self._chosen, self._copying):
            if own := {e: lengths[e] for e in unforced if self._drafter_for(e) is drafter}:
                drafts |= drafter.draft(own)
        return drafts

    def _forced_next(self, sequence: Sequence) -> list[int]:
        request = sequence.request
        return self._forced(request.id, len(sequence.tokens)) if request.constraint else []

    def _drafter_for(self, sequence: Sequence) -> Drafter:
        return self._copying if sequence.request.predicted_ids else self._chosen
