"""Lengthens spans with drafted tokens, and keeps the drafts that were right.

Every position is sampled with the noise it would have had anyway, and a draft is kept only if
the sample equals it. So drafts change the speed and nothing else.
"""

from collections import abc
from dataclasses import replace
from typing import NamedTuple

from pelton_engine.core.cache.manager import Cache
from pelton_engine.core.plan import PENDING, Capacity, Proposals, Span, StepResult
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.acceptance import SyntheticAcceptance, count_kept, count_right
from pelton_engine.core.speculative.host import Draft, HostDrafter
from pelton_engine.core.speculative.policy import FixedPolicy
from pelton_engine.core.step import PlannedStep

Tokens = abc.Sequence[int]

_MOST_COPYING = 64  # sequences; past that, a few copies gain less than looking for them costs
_SEQUENCES_PER_REST = 8  # for each so many, a fruitless look for copies skips a step


class Speculation(NamedTuple):
    host: HostDrafter
    policy: FixedPolicy
    synthetic: SyntheticAcceptance | None = None


class Speculator:
    def __init__(self, speculation: Speculation, capacity: Capacity, cache: Cache) -> None:
        self.drafted = self.accepted = 0  # tokens
        self._host, self._policy, self._synthetic = speculation
        self._capacity, self._cache = capacity, cache
        self._most_rows = min(capacity.sampled_rows or capacity.slots, capacity.shared_step_tokens)
        self._most_sequences = self._most_rows // 2 if capacity.drafter else _MOST_COPYING
        self._previous = PlannedStep()  # whose proposals the device holds
        self._rested = 0  # steps since the last look for copies

    def needs_result(self, step: PlannedStep) -> bool:
        """A draft must be checked before planning on, and can only follow a token that is known."""
        if step.drafted or step.proposals.drafts:
            return True
        if len(step.spans) > _MOST_COPYING or step.prefilled_tokens:
            return False
        self._rested = (self._rested + 1) % (1 + len(step.spans) // _SEQUENCES_PER_REST)
        if self._rested:
            return False
        copies, room = self._copies(step, step.sequences), self._room(step)
        return bool(copies and room > 0 and self._policy.to_copy(step, copies, room))

    def add_drafts(self, step: PlannedStep) -> None:
        """Adds drafts to the step's spans, and asks the device for the next step's."""
        previous, self._previous = self._previous, step
        if len(step.spans) > self._most_sequences:
            return
        self._lengthen_spans(step, previous)
        if self._capacity.drafter:
            self._request_proposals(step, self._capacity.drafter.most)

    def drop_rejected(self, step: PlannedStep, result: StepResult) -> StepResult:
        """Cuts each drafted span, and its result, to the part that was right."""
        if len(step.spans) <= self._most_sequences:
            self._policy.observe(step)
        if not step.drafted:
            return result
        step.spans, tokens, logprobs = list(step.spans), list(result.tokens), dict(result.logprobs)
        for index in step.drafted:
            sequence, span = step.sequences[index], step.spans[index]
            kept = 1 + self._count_accepted(sequence, span, tokens[index], result)
            sequence.computed = span.start + kept  # later steps write over the rest
            step.spans[index] = span._replace(tokens=span.tokens[:kept])
            tokens[index] = tokens[index][:kept]
            if index in logprobs:
                logprobs[index] = logprobs[index][:kept]
        return replace(result, tokens=tokens, logprobs=logprobs)

    def _lengthen_spans(self, step: PlannedStep, previous: PlannedStep) -> None:
        places = {
            sequence: index
            for index, (sequence, span) in enumerate(zip(step.sequences, step.spans, strict=True))
            if len(span.tokens) == 1 and sequence.computed == len(sequence.tokens)
        }
        room = self._room(step)
        if not places or room <= 0:
            return
        for sequence, draft in self._choose(step, list(places), previous, room).items():
            draft = draft[: max(0, min(room, sequence.final_position - sequence.computed))]
            index = places[sequence]
            if draft and self._reserve(step, index, sequence.computed + len(draft)):
                slot, start, known, new_pages, _ = step.spans[index]
                step.spans[index] = Span(slot, start, [*known, *draft], new_pages, 1 + len(draft))
                step.drafted.append(index)
                room -= len(draft)

    def _choose(
        self, step: PlannedStep, ready: list[Sequence], previous: PlannedStep, room: int
    ) -> dict[Sequence, list[int]]:
        copies = self._copies(step, ready)
        if not previous.proposals.drafts:
            lengths = self._policy.to_copy(step, copies, room) if copies else {}
            return {sequence: copies[sequence].tokens[:n] for sequence, n in lengths.items()}
        count = min(previous.proposals.drafts, max(1, room // len(ready)))
        proposed = {previous.spans[i].slot: previous.sequences[i] for i in previous.proposals.spans}
        drafts = {each: [PENDING] * count for each in ready if proposed.get(each.slot) is each}
        for sequence, copy in copies.items():
            if length := self._policy.to_replace(copy, count, len(ready)):
                drafts[sequence] = copy.tokens[:length]
        return drafts

    def _copies(self, step: PlannedStep, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        if len(step.spans) > _MOST_COPYING or self._synthetic:
            return {}
        return self._host.drafts(sequences)

    def _room(self, step: PlannedStep) -> int:
        """For drafted tokens."""
        return min(self._most_rows - len(step.spans), step.budget)

    def _request_proposals(self, step: PlannedStep, most: int) -> None:
        wanting = [
            index
            for index, (sequence, span) in enumerate(zip(step.sequences, step.spans, strict=True))
            if len(sequence.tokens) <= sequence.computed < sequence.final_position - 1
        ]
        if not wanting or (most := min(most, self._most_rows // len(wanting) - 1)) < 1:
            return
        if not (count := self._policy.to_propose(step, len(wanting), most)):
            return
        spans = []
        for index in wanting:
            span = step.spans[index]
            # The drafter's own KV reaches past the sampled token, to its last draft.
            reach = span.start + len(span.tokens) + 1 + count
            if reach <= self._capacity.max_context and self._reserve(step, index, reach):
                spans.append(index)
        if spans:
            step.proposals = Proposals(count, spans)

    def _reserve(self, step: PlannedStep, index: int, positions: int) -> bool:
        """A draft preempts no one."""
        if pages := self._cache.grow(step.sequences[index], positions):
            span = step.spans[index]
            step.spans[index] = span._replace(new_pages=[*span.new_pages, *pages])
        return pages is not None

    def _count_accepted(
        self, sequence: Sequence, span: Span, sampled: Tokens, result: StepResult
    ) -> int:
        drafts, is_proposed = span.tokens[1:], span.tokens[1] == PENDING
        if is_proposed:
            drafts = result.proposed[span.slot][: len(drafts)]
        if self._synthetic and not sequence.request.constraint:
            right = self._synthetic.count_right(drafts, sampled)
        else:
            right = count_right(drafts, sampled)
        if is_proposed:
            self._policy.rates.record(len(drafts), right)
        accepted = count_kept(right, sampled, sequence.request.end_ids)
        self.drafted += len(drafts)
        self.accepted += accepted
        sequence.costs.drafted_tokens += len(drafts)
        sequence.costs.accepted_draft_tokens += accepted
        return accepted
