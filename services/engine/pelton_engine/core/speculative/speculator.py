"""Lengthens spans with drafted tokens where that pays, and keeps the drafts that were right.

Every position is sampled with the noise it would have had anyway, and a draft is kept only if
the sample equals it. So drafts change the speed and nothing else.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, islice
from operator import itemgetter, mul
from typing import Protocol

from pelton_engine.core.cache.manager import Cache
from pelton_engine.core.plan import FAILED, LATE, Capacity, Span, StepResult
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep

MAX_DRAFT_TOKENS = 7  # decode attention takes spans of up to 8
MAX_DRAFTING = 64  # past so many rows in a step, a draft gains less than weighing it costs
_LOST_OVERLAP = 0.25  # of a step: the device idles while the host plans


class Drafter(Protocol):
    cost: float  # of a step of drafting, as a share of a step of the model

    def chances(self, sequence: Sequence) -> Iterable[float]:
        """For each token it could draft: how likely it is right if those before it are."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]: ...


class Speculator:
    def __init__(self, drafter: Drafter, capacity: Capacity, cache: Cache) -> None:
        self.drafted = self.accepted = 0  # tokens
        self._drafter = drafter
        self._cache = cache
        self._row_cost = capacity.row_cost
        self._fixed_cost = _LOST_OVERLAP if capacity.overlaps else 0.0
        self._max_rows = min(capacity.sampled_rows or capacity.slots, capacity.shared_step_tokens)

    def needs_result(self, step: PlannedStep, running: list[Sequence]) -> bool:
        """A draft must be checked before planning on, and can only follow a token that is known."""
        return bool(step.drafted or self._lengths(running, step.tokens))

    def add_drafts(self, step: PlannedStep) -> None:
        places = {
            sequence: index
            for index, (sequence, span) in enumerate(zip(step.sequences, step.spans, strict=True))
            if len(span.tokens) == 1 and sequence.computed == len(sequence.tokens)
        }
        lengths = self._lengths(list(places), step.tokens)
        for sequence, draft in self._drafter.draft(lengths).items():
            pages = self._cache.grow(sequence, sequence.computed + len(draft)) if draft else None
            if pages is None:  # a draft preempts no one
                continue
            index = places[sequence]
            slot, start, known, new_pages, _ = step.spans[index]
            tokens = [*known, *draft]
            step.spans[index] = Span(slot, start, tokens, [*new_pages, *pages], len(tokens))
            step.drafted.append(index)

    def drop_rejected(self, step: PlannedStep, result: StepResult) -> StepResult:
        """Cuts each drafted span, and its result, to the part that was right."""
        step.spans, tokens, logprobs = list(step.spans), list(result.tokens), dict(result.logprobs)
        for index in step.drafted:
            sequence, span = step.sequences[index], step.spans[index]
            kept = _count_kept(span.tokens[1:], list(tokens[index]), sequence.request.end_ids)
            self.drafted += len(span.tokens) - 1
            self.accepted += kept - 1
            sequence.costs.drafted_tokens += len(span.tokens) - 1
            sequence.costs.accepted_draft_tokens += kept - 1
            sequence.computed = span.start + kept  # later steps write over the rest
            step.spans[index] = span._replace(tokens=span.tokens[:kept])
            tokens[index] = tokens[index][:kept]
            if index in logprobs:
                logprobs[index] = logprobs[index][:kept]
        return replace(result, tokens=tokens, logprobs=logprobs)

    def _lengths(self, sequences: list[Sequence], rows: int) -> Mapping[Sequence, int]:
        """The drafts that give a step of `rows` tokens the most tokens per unit of time."""
        lengths: Counter[Sequence] = Counter()
        if not sequences or rows > MAX_DRAFTING:
            return lengths
        drafted_tokens = [(c, sequence) for sequence in sequences for c in self._chances(sequence)]
        drafted_tokens.sort(key=itemgetter(0), reverse=True)
        draft_cost = self._row_cost + self._drafter.cost * (self._row_cost + 1 / len(sequences))
        plain_cost = 1 + rows * self._row_cost
        tokens, cost = float(rows), plain_cost
        for chance, sequence in drafted_tokens[: max(0, self._max_rows - rows)]:
            if chance / draft_cost <= tokens / cost:
                break
            lengths[sequence] += 1
            tokens, cost = tokens + chance, cost + draft_cost
        return lengths if tokens / (cost + self._fixed_cost) > rows / plain_cost else {}

    def _chances(self, sequence: Sequence) -> Iterable[float]:
        """That a draft is right up to each of its tokens."""
        room = max(0, min(MAX_DRAFT_TOKENS, sequence.final_position - len(sequence.tokens)))
        return accumulate(islice(self._drafter.chances(sequence), room), mul)


def _count_kept(draft: Iterable[int], sampled: list[int], end_ids: frozenset[int]) -> int:
    """How many of a span's samples a run with no draft would have drawn."""
    count = 1
    for drafted_token in draft:
        if (
            sampled[count - 1] != drafted_token
            or drafted_token in end_ids
            or sampled[count] in (FAILED, LATE)
        ):
            break
        count += 1
    return count
