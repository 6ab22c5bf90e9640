"""Where a completion's time went, over all the engines that have run it."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from pelton.v1.engine_pb2 import Output

Fields = dict[str, str | int | float]

_ALWAYS = ("queue_seconds", "prefill_seconds", "decode_seconds")
_PHASES = (*_ALWAYS, "paused_seconds", "preempted_seconds", "resume_seconds", "image_seconds")
_BESIDE = ("beside_prompts_seconds", "other_prompt_tokens")
_COUNTS = ("preemptions", "resumes", "drafted_tokens", "accepted_draft_tokens")


class JobTimes:
    """An engine reports them with a request's end, which for a cancelled one follows the call's."""

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens: int | None = None
        self.amounts: dict[str, float] = defaultdict(int)
        self.miss: tuple[str, int] | None = None
        self.in_engine = False
        self.on_leaving: Callable[[], None] | None = None
        self._since = time.monotonic()
        self._phase = "queue_seconds"
        self._first: tuple[float, float] | None = None  # when an output came, and the queue's share

    def sent(self) -> None:
        self.book()
        self.in_engine = True

    def began(self, first: Output) -> None:
        """Kept apart, in case this engine never reports."""
        self._first = (time.monotonic(), first.queue_seconds) if self.in_engine else None
        if self.cached_tokens is None:
            self.cached_tokens = first.cached_tokens

    def ended(self, last: Output) -> None:
        for field, value in last.timing.ListFields():
            if not field.name.startswith("cache_miss"):
                self.amounts[field.name] += value
        if self.cached_tokens is None:
            self.cached_tokens = last.cached_tokens or last.end.usage.cached_tokens
        if last.timing.cache_miss and not self.amounts["resumes"]:
            self.miss = (last.timing.cache_miss, last.timing.cache_miss_token)
        self._leave()

    def lost(self) -> None:
        """With its engine, so this worker's clock must stand in. It cannot see a preemption."""
        if not self.in_engine:
            return
        if self._first:
            at, queued = self._first
            self.amounts["queue_seconds"] += queued
            self.amounts["prefill_seconds"] += max(0, at - self._since - queued)
            self._since, self._phase = at, "decode_seconds"
        self.book()
        self._leave()

    def resume(self) -> None:
        self.amounts["resumes"] += 1
        self._since, self._phase = time.monotonic(), "resume_seconds"

    def awaits_pixels(self) -> None:
        """The engine has sent it back, to have its images decoded."""
        self.in_engine, self._phase = False, "image_seconds"

    def book(self) -> None:
        """Counts the time that it has just spent outside any engine."""
        now = time.monotonic()
        if self._phase:
            self.amounts[self._phase] += now - self._since
        self._since = now

    def _leave(self) -> None:
        self.in_engine, self._first, self._phase = False, None, ""
        if self.on_leaving:
            self.on_leaving()


def timing_fields(jobs: Sequence[JobTimes]) -> Fields:
    """The times are those of the slowest completion. The counts are of them all."""
    for job in jobs:
        job.book()
    slowest = max(jobs, key=lambda job: sum(job.amounts[name] for name in _PHASES))
    fields: Fields = {name: round(slowest.amounts[name], 4) for name in (*_PHASES, *_BESIDE)}
    fields |= {name: sum(job.amounts[name] for job in jobs) for name in _COUNTS}
    shown = {*_ALWAYS, *(["accepted_draft_tokens"] if fields["drafted_tokens"] else [])}
    fields = {name: value for name, value in fields.items() if value or name in shown}
    if miss := next((job.miss for job in jobs if job.miss), None):
        fields["cache_miss"], fields["cache_miss_token"] = miss
    return fields
