"""Keeps a scored page's log probabilities with it, so that scoring can start from a cached prefix.

Row r scores token r + 1. So a page's key settles all but its last row's score, which is kept for
each of a few tokens that have followed the page.
"""

from array import array
from collections import abc
from dataclasses import dataclass, field
from itertools import chain

from pelton_engine.core.cache.group import Wait
from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.plan import PAGE_TOKENS, TokenLogprobs
from pelton_engine.core.sequence import Sequence

_FOLLOWERS = 16


@dataclass(slots=True)
class _ScoredPage:
    alternatives: int
    top_ids: "array[int]"  # row after row
    top_values: "array[float]"
    inner: "array[float]"  # of the page's tokens after its first
    followers: dict[int, float]  # by token, oldest first

    def rows(self, tokens: abc.Sequence[int], wanted: int) -> abc.Iterator[TokenLogprobs]:
        """`tokens` are those that the rows score."""
        ids, values = self.top_ids.tolist(), self.top_values.tolist()
        for row, logprob in enumerate([*self.inner, self.followers[tokens[-1]]]):
            top = slice(row * self.alternatives, row * self.alternatives + wanted)
            yield TokenLogprobs(tokens[row], logprob, ids[top], values[top])


@dataclass(slots=True)
class _Progress:
    page: int  # the next that the sequence will have scored
    rows: list[TokenLogprobs] = field(default_factory=list)  # of that page, so far


class ScoreCache:
    """Only a sequence that `awaits_all_scores` takes from it. Any other passes unhindered."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._scored: dict[bytes, _ScoredPage] = {}  # by key
        self._scoring: dict[Sequence, _Progress] = {}

    def restorable(self, sequence: Sequence, pages: int) -> int | Wait:
        """How many of its first `pages` have the scores that it wants."""
        if not sequence.awaits_all_scores:
            return pages
        for index in range(pages):
            scored = self._find(sequence, index)
            if scored is None:
                if scorer := self._scorer_of(sequence, index):
                    return Wait(scorer)
                return index
            if sequence.tokens[(index + 1) * PAGE_TOKENS] not in scored.followers:
                return index
        return pages

    def admit(self, sequence: Sequence, pages: int) -> None:
        if not sequence.awaits_all_scores:
            return
        self._scoring[sequence] = _Progress(pages)
        for index, key in enumerate(sequence.keys[:pages]):
            tokens = sequence.tokens[index * PAGE_TOKENS + 1 : (index + 1) * PAGE_TOKENS + 1]
            sequence.cached_scores += self._scored[key].rows(tokens, _alternatives(sequence))

    def pass_on(
        self, sequence: Sequence, scores: abc.Sequence[TokenLogprobs]
    ) -> abc.Sequence[TokenLogprobs]:
        """Takes a step's scores, once its pages are published. Returns those that are now due."""
        if scores and (progress := self._scoring.get(sequence)):
            rows = [*progress.rows, *scores]
            whole = len(rows) - len(rows) % PAGE_TOKENS
            for first in range(0, whole, PAGE_TOKENS):
                self._keep(sequence, progress.page, rows[first : first + PAGE_TOKENS])
                progress.page += 1
            progress.rows = rows[whole:]
        if sequence.cached_scores:
            scores, sequence.cached_scores = [*sequence.cached_scores, *scores], []
        return scores

    def release(self, sequence: Sequence) -> None:
        self._scoring.pop(sequence, None)

    def clear(self) -> None:
        self._scored.clear()

    def _find(self, sequence: Sequence, index: int) -> _ScoredPage | None:
        scored = self._scored.get(sequence.keys[index])
        return scored if scored and scored.alternatives >= _alternatives(sequence) else None

    def _scorer_of(self, sequence: Sequence, index: int) -> Sequence | None:
        """A running sequence that will soon have scored this page of the waiting one."""
        for other, progress in self._scoring.items():
            if (
                progress.page <= index < (len(other.request.prompt_ids) - 1) // PAGE_TOKENS
                and sequence.keys[index] in other.keys[index : index + 1]
                and _alternatives(other) >= _alternatives(sequence)
                and other.priority <= sequence.priority
            ):
                return other
        return None

    def _keep(self, sequence: Sequence, index: int, rows: list[TokenLogprobs]) -> None:
        if index >= len(sequence.keys):  # the prefix cache is off
            return
        if len(self._scored) > 2 * self._pool.total:  # most are of pages that have been evicted
            self._scored = {k: v for k, v in self._scored.items() if self._pool.find(k) is not None}
        if (scored := self._find(sequence, index)) is None:
            scored = self._scored[sequence.keys[index]] = _ScoredPage(
                _alternatives(sequence),
                array("i", chain.from_iterable(row.top_token_ids for row in rows)),
                array("f", chain.from_iterable(row.top_logprobs for row in rows)),
                array("f", (row.logprob for row in rows[:-1])),
                {},
            )
        scored.followers[rows[-1].token_id] = rows[-1].logprob
        if len(scored.followers) > _FOLLOWERS:
            del scored.followers[next(iter(scored.followers))]


def _alternatives(sequence: Sequence) -> int:
    return sequence.request.sampling.prompt_logprobs or 0
