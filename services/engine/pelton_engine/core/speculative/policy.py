"""Decides how many drafts a step checks, and how many the device drafts for the next."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from operator import itemgetter

from pelton_engine.core.plan import MAX_DRAFTS, Capacity
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.acceptance import AcceptanceRates
from pelton_engine.core.speculative.costs import Load, StepCosts
from pelton_engine.core.speculative.host import Draft
from pelton_engine.core.step import PlannedStep

_COUNTS = (1, 2, 3, 5, 7, 11, MAX_DRAFTS)  # each is timed on its own, so they are few
_FEW_SEQUENCES = 4  # with no more, a long copy adds little to a step that has drafts anyway
_LIKELY = 0.5


class FixedPolicy:
    """Always so many, as far as a step has room."""

    def __init__(self, count: int) -> None:
        self.rates = AcceptanceRates()
        self._count = count

    def to_propose(self, step: PlannedStep, sequences: int, most: int) -> int:
        return min(self._count, most)

    def to_copy(
        self, step: PlannedStep, copies: Mapping[Sequence, Draft], room: int
    ) -> Mapping[Sequence, int]:
        most = min(self._count, max(1, room // len(copies)))
        return {sequence: min(most, len(copy.tokens)) for sequence, copy in copies.items()}

    def to_replace(self, copy: Draft, proposed: int, sequences: int) -> int:
        """How much of a copy to check in place of the device's drafts: none, unless likelier."""
        return self._if_likelier(copy, proposed, proposed)

    def observe(self, step: PlannedStep) -> None:
        self.rates.fade()

    def _if_likelier(self, copy: Draft, length: int, proposed: int) -> int:
        is_likelier = sum(copy.chances[:length]) > sum(self.rates.chances()[:proposed])
        return min(length, len(copy.tokens)) if is_likelier else 0


class MeasuredPolicy(FixedPolicy):
    """The counts that give the most tokens in a unit of time, down to none."""

    def __init__(self, capacity: Capacity, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(MAX_DRAFTS)
        self._costs = StepCosts(capacity)
        self._overlaps, self._clock = capacity.overlaps, clock
        self._previous, self._previous_end = PlannedStep(), 0.0

    def to_propose(self, step: PlannedStep, sequences: int, most: int) -> int:
        if (load := self._load_if_timed(step)) is None:
            return 0
        chances = self.rates.chances()

        def speed_up(count: int) -> float:
            cost = self._costs.of(load, sequences, count, count * sequences) if count else 1
            return (1 + sum(chances[:count])) / cost

        return max([0, *(count for count in _COUNTS if count < most), most], key=speed_up)

    def to_copy(
        self, step: PlannedStep, copies: Mapping[Sequence, Draft], room: int
    ) -> Mapping[Sequence, int]:
        if (load := self._load_if_timed(step)) is None:
            return {}
        tokens = [(chance, each) for each, copy in copies.items() for chance in copy.chances]
        tokens = sorted(tokens, key=itemgetter(0), reverse=True)[:room]
        chances, sequences = [chance for chance, _ in tokens], len(step.spans)

        def speed_up(count: int) -> float:
            cost = self._costs.of(load, sequences, 0, count) if count else 1
            return (1 + sum(chances[:count]) / sequences) / cost

        counts = {min(len(tokens), 2**power - 1) for power in range(len(tokens).bit_length() + 1)}
        return Counter(sequence for _, sequence in tokens[: max(sorted(counts), key=speed_up)])

    def to_replace(self, copy: Draft, proposed: int, sequences: int) -> int:
        likely = sum(chance > _LIKELY for chance in copy.chances)
        length = max(likely, proposed) if sequences <= _FEW_SEQUENCES else proposed
        return self._if_likelier(copy, length, proposed)

    def observe(self, step: PlannedStep) -> None:
        """The step has just ended. It took the time since the one before it did."""
        super().observe(step)
        previous, started = self._previous, self._previous_end
        self._previous, self._previous_end = step, self._clock()
        if step.works_on_prompts:
            return
        # Where steps overlap, the drafter runs after its step's tokens have been read.
        proposed = (previous if self._overlaps else step).proposals.drafts
        drafts = step.tokens - len(step.spans)
        was_held_up = previous.drafted or previous.works_on_prompts
        if proposed or drafts or not (self._overlaps and was_held_up):
            seconds = self._previous_end - started
            self._costs.record(_load(step), len(step.spans), proposed, drafts, seconds)

    def _load_if_timed(self, step: PlannedStep) -> Load | None:
        """None holds drafts back, so that a plain step of this load can be timed."""
        load = _load(step)
        return load if step.works_on_prompts or self._costs.knows_plain(load) else None


def _load(step: PlannedStep) -> Load:
    return Load.of(len(step.spans), sum(span.start for span in step.spans))
