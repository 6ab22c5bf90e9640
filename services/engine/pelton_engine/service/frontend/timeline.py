"""Where one request's time goes. It costs nothing between a request's first token and its last."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from pelton.v1.engine_pb2 import Timing
from pelton_engine.core.output import Costs, Load

QUEUE, PREFILL, DECODE = "queue_seconds", "prefill_seconds", "decode_seconds"
_PAUSED, _PREEMPTED = "paused_seconds", "preempted_seconds"


@dataclass(slots=True)
class PromptWork:
    """Running totals of the engine's, whose growth shows what a request has run beside."""

    tokens: int = 0
    seconds: float = 0.0  # of the steps that computed them
    _reported_at: float = 0.0

    def note(self, load: Load) -> None:
        now = time.monotonic()
        if load.prefilled_tokens != self.tokens:
            self.tokens = load.prefilled_tokens
            self.seconds += now - self._reported_at
        self._reported_at = now


class _Event(NamedTuple):
    at: float
    name: str
    begins: bool = True


class Timeline:
    def __init__(self, work: PromptWork) -> None:
        self._work = work
        self._tokens_before = work.tokens
        self._seconds_before: float | None = None
        self._events = [_Event(time.monotonic(), QUEUE)]
        self._is_paused = False

    def admit(self, at: float) -> None:
        self._events.append(_Event(at, PREFILL))

    def begin_decoding(self) -> None:
        self._events.append(_Event(time.monotonic(), DECODE))
        self._seconds_before = self._work.seconds

    def pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._events.append(_Event(time.monotonic(), _PAUSED, is_paused))

    def seconds(self, preemption_times: list[float]) -> dict[str, float]:
        """Each moment until now counts once: as paused, else as preempted, else as its phase."""
        preemptions = (_Event(at, _PREEMPTED, i % 2 == 0) for i, at in enumerate(preemption_times))
        events = [*sorted([*self._events, *preemptions]), _Event(time.monotonic(), "")]
        totals = dict.fromkeys((QUEUE, PREFILL, DECODE, _PAUSED, _PREEMPTED), 0.0)
        phase, halts = QUEUE, {_PAUSED: False, _PREEMPTED: False}
        for event, following in pairwise(events):
            if event.name in halts:
                halts[event.name] = event.begins
            else:
                phase = event.name
            halt = next((name for name, holds in halts.items() if holds), None)
            totals[halt or phase] += following.at - event.at
        return totals

    def report(self, costs: Costs, timing: Timing) -> None:
        for name, seconds in self.seconds(costs.preemption_times).items():
            setattr(timing, name, seconds)
        if self._seconds_before is not None:
            beside = self._work.seconds - self._seconds_before
            timing.beside_prompts_seconds = min(beside, timing.decode_seconds)
        others = self._work.tokens - self._tokens_before - costs.prefilled_tokens
        timing.other_prompt_tokens = max(0, others)
        timing.preemptions = (len(costs.preemption_times) + 1) // 2
        timing.drafted_tokens = costs.drafted_tokens
        timing.accepted_draft_tokens = costs.accepted_draft_tokens
        if costs.miss:
            timing.cache_miss, timing.cache_miss_token = costs.miss
