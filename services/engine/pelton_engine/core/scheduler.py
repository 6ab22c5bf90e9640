"""Decides which tokens each step computes, and turns a step's result into outputs.

One step may be planned while the one before it still runs. Steps run in order, so pages and
slots are released at once: whoever takes them next writes after every step already launched.
"""

import math
import time
from bisect import insort
from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from pelton_engine.core.cache.group import Wait
from pelton_engine.core.cache.manager import Cache, Hit
from pelton_engine.core.output import FinishReason, Load, Output, Started, StepOutputs
from pelton_engine.core.plan import (
    FAILED,
    LATE,
    PAGE_TOKENS,
    PENDING,
    Admission,
    Capacity,
    Span,
    StepPlan,
    StepResult,
    lone_entry,
)
from pelton_engine.core.queue import WaitingQueue
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import NO_SLOT, Sequence
from pelton_engine.core.speculative.speculator import Speculation, Speculator
from pelton_engine.core.step import PlannedStep
from pelton_engine.core.vision.stage import TowerStage

_NOT_FINITE = "the model's logits are not finite; check the checkpoint, or try --dtype float32"
_HITS_PER_STEP = 16_384  # cached pages; finding and sharing so many takes about 5 ms
_PARKING_HITS = 48  # parking a sequence takes as long, and as one more for every 8 that it shares
_LOOK_AHEAD = 64  # waiting requests, past those that would fill the step, that may pass them
_HEAD_START = 32  # the most arrivals that a request whose pages may soon be evicted goes before
_order = attrgetter("order")


class Scheduler:
    def __init__(
        self, capacity: Capacity, prefix_cache: bool = True, speculation: Speculation | None = None
    ) -> None:
        self._capacity = capacity
        self._cache = Cache(capacity, prefix_cache)
        self.tiers = self._cache.tiers
        self._tower = TowerStage(capacity.tower)
        self._speculator = speculation and Speculator(speculation, capacity, self._cache)
        # No more run than the smaller budget has tokens, so every step has room for each.
        self._free_slots = list(reversed(range(min(capacity.slots, capacity.shared_step_tokens))))
        self._unfinished: dict[int, Sequence] = {}
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # in order
        self._uncommitted: deque[PlannedStep] = deque()
        self._steps = 0
        self._lacks_room = False  # for the head of the queue
        self._preemptions = self._prefilled_tokens = 0

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self._uncommitted

    @property
    def load(self) -> Load:
        speculator, tiers = self._speculator, self.tiers
        drafts = (speculator.drafted, speculator.accepted) if speculator else (0, 0)
        counts = (self._cache.used_pages, self._preemptions, self._prefilled_tokens, *drafts)
        return Load(len(self._running), *counts, tiers.load, tiers.is_saving)

    def add(self, request: Request) -> Output | None:
        """Queues a request, or returns its end if it leaves nothing to compute."""
        sequence = Sequence(request)
        reason = sequence.finish_reason()
        if reason and sequence.first_logit_row == len(sequence.tokens) - 1:
            return Output(request.id, end=sequence.end(reason))
        if self._lacks_room and self._waiting.line and self._cache.is_resident(sequence):
            sequence.move_up(_HEAD_START)
        self._unfinished[request.id] = sequence
        self._waiting.add(sequence)
        return None

    def cancel(self, request_id: int) -> Sequence | None:
        """Returns the request's sequence, for the caller to `end`, unless it has already ended."""
        if sequence := self._unfinished.get(request_id):
            self._remove(sequence)
        return sequence

    def abandon(self) -> list[int]:
        """Drops every request, whose IDs it returns, and every uncommitted step."""
        self._cache.abandon()
        self._tower.abandon()
        request_ids = list(self._unfinished)
        for request_id in reversed(request_ids):  # the queue shortens from its end
            self.cancel(request_id)
        self._uncommitted.clear()
        return request_ids

    def clear_cache(self) -> None:
        assert not self._unfinished
        self.abandon()
        self._cache.clear()

    def plan(self) -> StepPlan | None:
        """The next step, unless it has no work or must wait. At most one may be uncommitted."""
        speculator, uncommitted = self._speculator, self._uncommitted
        if speculator and uncommitted and speculator.needs_result(uncommitted[-1]):
            return None
        step = PlannedStep()
        self._make_way(step)
        mid_prompt = self._plan_decoding(step)
        capacity = self._capacity
        step.budget = capacity.shared_step_tokens if step.spans else capacity.step_tokens
        step.budget -= len(step.spans)
        prompts = {sequence: sequence.computable - sequence.computed for sequence in mid_prompt}
        # A preempted sequence must see its last sample committed before it starts again.
        if self._waiting.line and not step.preempted:
            prompts |= self._admissible(step.budget)
        if prompts:
            self._plan_prompts(step, prompts)
        if not (step.spans or step.works_on_prompts):
            return None
        if speculator:
            speculator.add_drafts(step)
        uncommitted.append(step)
        self._steps += 1
        drafted = [step.spans[index] for index in step.drafted]
        laid_out = self._cache.lay_out(step), step.proposals, self._tower.lay_out(step)
        return StepPlan(self._steps, step.spans, step.admissions, drafted, *laid_out)

    def commit(self, result: StepResult) -> StepOutputs:
        """Takes the result of the oldest uncommitted step."""
        step = self._uncommitted.popleft()
        if self._speculator:
            result = self._speculator.drop_rejected(step, result)
        outputs = StepOutputs(started=step.started)
        self._prefilled_tokens += step.prefilled_tokens
        detailed = result.logprobs.keys() | result.prompt_logprobs.keys()
        lone = result.lone_logprobs
        rows = zip(step.sequences, step.spans, result.tokens, strict=True)
        for index, (sequence, span, sampled) in enumerate(rows):
            # Since this step was planned, it may have ended, or its PENDING token been late.
            if sequence.ended or span.start == len(sequence.tokens):
                continue
            written = span.start + len(span.tokens)
            if LATE in sampled:  # a later step computes the last row again
                sequence.computed = written = written - 1
                sampled = ()
            if written - sequence.published >= PAGE_TOKENS and sequence.slot != NO_SLOT:
                self._cache.publish(sequence, written)
            if len(sampled) == 1 and written < sequence.final_position and index not in detailed:
                token, request = sampled[0], sequence.request
                if token != FAILED and token not in request.end_ids:
                    sequence.tokens.append(token)
                    outputs.request_ids.append(request.id)
                    outputs.token_ids.append(token)
                    if index in lone:
                        outputs.logprobs[request.id] = lone[index]
                    continue
            scores = self._cache.pass_on_scores(sequence, result.prompt_logprobs.get(index, ()))
            if sampled or scores:
                logprobs = result.logprobs.get(index, ())[: len(sampled)]
                if sampled and index in lone:
                    logprobs = [lone_entry(sampled[0], lone[index])]
                output = Output(sequence.request.id, sampled, logprobs, scores)
                outputs.others.append(self._commit_rows(sequence, written, output))
        self._cache.commit(step)
        self._waiting.wake_served()
        return outputs

    def _make_way(self, step: PlannedStep) -> None:
        """Preempts less urgent sequences until the head of the queue has room."""
        waiting, running = self._waiting.line, self._running
        if waiting and running and waiting[0].priority < running[-1].priority:
            head, hit = waiting[0], self._cache.match(waiting[0])
            while isinstance(hit, Hit) and running and head.priority < running[-1].priority:
                if self._free_slots and self._fits(head, hit):
                    break
                self._preempt(step)

    def _plan_decoding(self, step: PlannedStep) -> list[Sequence]:
        """Gives a span to each sequence with one token to go. Returns those with more."""
        spans, sequences, mid_prompt = step.spans, step.sequences, []
        pending = (PENDING,)
        for sequence in self._running:  # preemption shortens it from the end
            start, known = sequence.computed, len(sequence.tokens)
            if start == sequence.final_position:
                continue
            if known - start > 1:
                mid_prompt.append(sequence)
                continue
            new_pages = () if start % PAGE_TOKENS else self._grow(step, sequence, start + 1)
            if new_pages is None:
                break
            tokens = pending if start == known else (sequence.tokens[start],)
            spans.append(Span(sequence.slot, start, tokens, new_pages, 1))
            sequences.append(sequence)
            sequence.computed = start + 1
        return mid_prompt

    def _admissible(self, budget: int) -> dict[Sequence, int]:
        """The head of the queue, as far as there is room for it all, and the tokens each lacks.

        A sequence whose prefix another is computing, or is about to, is parked until that is done.
        """
        found: dict[Sequence, int] = {}
        room, allowance = self._cache.room(len(self._running)), _HITS_PER_STEP
        look_ahead, ahead, slots = _LOOK_AHEAD, None, len(self._free_slots)
        self._lacks_room = False
        for sequence in self._waiting.line.copy():
            if not slots or allowance <= 0 or not look_ahead:
                break
            if isinstance(hit := self._cache.match(sequence, ahead), Wait):
                pages = self._cache.await_prefix(sequence, hit.producer)
                self._waiting.park(sequence, hit.producer, pages * PAGE_TOKENS)
                allowance -= _PARKING_HITS + pages // 8
                continue
            if not self._cache.take_room(room, sequence, hit):
                self._lacks_room = True
                break
            allowance, ahead, slots = allowance - hit.work, sequence, slots - 1
            if self._cache.is_loading(sequence, hit):  # it keeps its place and its room
                allowance -= _PARKING_HITS
                continue
            found[sequence] = sequence.computable - len(hit.pages) * PAGE_TOKENS
            if budget <= 0:
                look_ahead -= 1
            budget -= found[sequence]
        return found

    def _plan_prompts(self, step: PlannedStep, lacking: dict[Sequence, int]) -> None:
        """The most urgent go first, then the shortest; but the first in line keeps half."""
        first = min(lacking, key=_order)
        kept = min(lacking[first], (step.budget + 1) // 2)
        for sequence in sorted(lacking, key=lambda each: (each.priority, lacking[each])):
            kept = 0 if sequence is first else kept
            if step.budget <= kept:
                continue
            pages = self._admit(step, sequence) if sequence.slot == NO_SLOT else ()
            if pages is not None:
                self._plan_chunk(step, sequence, step.budget - kept, pages)

    def _plan_chunk(
        self, step: PlannedStep, sequence: Sequence, budget: int, new_pages: Iterable[int]
    ) -> None:
        start, depth = sequence.computed, self._capacity.token_depth
        weight = 1 + start // depth if depth else 1  # attention takes longer deep in a prompt
        end = min(sequence.computable, start + max(budget // weight, min(budget, PAGE_TOKENS)))
        if (end := self._tower.reach(step, sequence, start, end)) == start:
            return
        logit_rows = max(0, end - max(start, sequence.first_logit_row))
        chunk = sequence.tokens[start:end]
        step.spans.append(Span(sequence.slot, start, chunk, list(new_pages), logit_rows))
        step.sequences.append(sequence)
        step.budget -= min(budget, (end - start) * weight)
        step.prefilled_tokens += end - start
        sequence.costs.prefilled_tokens += end - start
        sequence.computed = end
        sequence.scored = max(sequence.scored, end)

    def _fits(self, sequence: Sequence, hit: Hit) -> bool:
        return self._cache.take_room(self._cache.room(len(self._running)), sequence, hit)

    def _admit(self, step: PlannedStep, sequence: Sequence) -> list[int] | None:
        """Returns the pages for its whole prompt, or None if it must wait after all."""
        hit = self._cache.match(sequence)  # another admission may have claimed or evicted some
        if isinstance(hit, Wait) or not self._fits(sequence, hit):
            return None
        if self._cache.is_loading(sequence, hit):
            return None
        start = len(hit.pages) * PAGE_TOKENS
        if self._tower.reach(step, sequence, start, start + 1) == start:  # it would have no span
            return None
        sequence.slot = self._free_slots.pop()
        self._cache.admit(sequence, hit)
        now = time.monotonic()
        if sequence.started:
            sequence.costs.preemption_times.append(now)
        else:
            sequence.started = True
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt_ids))
            step.started.append(Started(sequence.request.id, now, sequence.cached_tokens))
        self._waiting.remove(sequence)
        insort(self._running, sequence, key=_order)
        step.admissions.append(Admission(sequence.slot, sequence.request, sequence.output_ids))
        return sequence.pages

    def _grow(self, step: PlannedStep, sequence: Sequence, length: int) -> list[int] | None:
        """Takes the pages for `length` positions. None if the sequence itself had to yield."""
        while (pages := self._cache.grow(sequence, length)) is None:
            if self._preempt(step) is sequence:
                return None
        return pages

    def _preempt(self, step: PlannedStep) -> Sequence:
        last = self._running[-1]
        self._release(last)
        self._waiting.add(last)
        self._preemptions += 1
        last.costs.preemption_times.append(time.monotonic())
        step.preempted = True
        return last

    def _commit_rows(self, sequence: Sequence, written: int, output: Output) -> Output:
        """The general case: log probabilities, a failure or an ending."""
        if FAILED in output.token_ids or any(math.isnan(s.logprob) for s in output.prompt_logprobs):
            self._remove(sequence)
            return Output(output.request_id, end=sequence.end(FinishReason.ERROR, _NOT_FINITE))
        sequence.tokens.extend(output.token_ids)
        if written == len(sequence.tokens) - 1 and (reason := sequence.finish_reason()):
            self._remove(sequence)
            return output._replace(end=sequence.end(reason))
        return output

    def _remove(self, sequence: Sequence) -> None:
        del self._unfinished[sequence.request.id]
        self._tower.release(sequence)
        if sequence.slot == NO_SLOT:
            self._waiting.remove(sequence)
            self._waiting.wake_waiters_of(sequence)
        else:
            self._release(sequence)
            self._cache.end(sequence)

    def _release(self, sequence: Sequence) -> None:
        """The one way out of running, for every ending and for preemption."""
        self._running.remove(sequence)
        self._cache.release(sequence)
        self._waiting.wake_waiters_of(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT
