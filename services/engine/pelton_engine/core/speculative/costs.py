"""What a step with drafts costs, in plain steps of the same load. It is measured while serving."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from pelton_engine.core.plan import Capacity

_SAMPLES = 5  # a time is the median of the last few, so that one stall does not count
_PLAIN_SAMPLES = 2  # before anything is compared with a plain step
_PLAIN_LASTS = 256  # steps at one load, after which a plain step is timed again
_COST_LASTS = 4096  # and after which a choice that seemed dear is tried again
_LOST_OVERLAP = 0.05  # of a step, at least: the host cannot plan the next one meanwhile
_CONTEXT_UNIT = 16_384  # tokens in all; fewer add little to a step


class Load(NamedTuple):
    """Steps of one load take about as long without drafts."""

    sequences: int
    context: int

    @staticmethod
    def of(sequences: int, context: int) -> "Load":
        return Load(_half_octave(sequences), (context // _CONTEXT_UNIT).bit_length())


@dataclass(slots=True)
class _Samples:
    values: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    taken_at: int = 0  # the last of them, in steps at their load

    def add(self, value: float, now: int, lasts: int) -> None:
        if now - self.taken_at > lasts:
            self.values.clear()
        self.values.append(value)
        self.taken_at = now

    def typical(self, now: int, lasts: int, fewest: int = 1) -> float | None:
        is_known = len(self.values) >= fewest and now - self.taken_at <= lasts
        return median(self.values) if is_known else None


class StepCosts:
    """A choice that has not been timed gets a hopeful estimate, and so is tried."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._steps: dict[Load, int] = defaultdict(int)
        self._plain: dict[Load, _Samples] = defaultdict(_Samples)  # seconds
        self._costs: dict[tuple[Load, int, int], _Samples] = defaultdict(_Samples)

    def knows_plain(self, load: Load) -> bool:
        return self._plain_seconds(load) is not None

    def of(self, load: Load, sequences: int, proposed: int, drafts: int) -> float:
        """The device `proposed` so many for each sequence, and the step checks `drafts` in all."""
        samples = self._costs[load, proposed, _half_octave(1 + drafts / sequences)]
        # A GPU's drafter is slow in its first two steps of a shape, until it has its graph.
        fewest = _SAMPLES if proposed and self._capacity.overlaps else 1
        if (measured := samples.typical(self._steps[load], _COST_LASTS, fewest)) is not None:
            return max(measured, 1.0)
        row_cost, drafter = self._capacity.row_cost, self._capacity.drafter
        cost = 1 + drafts * row_cost / (1 + sequences * row_cost)
        if drafter and proposed:
            cost += drafter.pass_cost * (1 if drafter.drafts_in_one_pass else proposed)
        return cost + _LOST_OVERLAP * self._capacity.overlaps

    def record(
        self, load: Load, sequences: int, proposed: int, drafts: int, seconds: float
    ) -> None:
        now = self._steps[load] = self._steps[load] + 1
        if not proposed and not drafts:
            self._plain[load].add(seconds, now, _PLAIN_LASTS)
        elif plain := self._plain_seconds(load):
            samples = self._costs[load, proposed, _half_octave(1 + drafts / sequences)]
            samples.add(seconds / plain, now, _COST_LASTS)

    def _plain_seconds(self, load: Load) -> float | None:
        return self._plain[load].typical(self._steps[load], _PLAIN_LASTS, _PLAIN_SAMPLES)


def _half_octave(count: float) -> int:
    return round(2 * math.log2(count))
