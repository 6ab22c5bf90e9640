"""Drives a runner with the scheduler, launching each step before the last is read back."""

from collections.abc import Callable

from pelton_engine.core.output import FinishReason, Load, Output, StepOutputs
from pelton_engine.core.plan import LaunchedStep, StepResult, StepRunner
from pelton_engine.core.pooling import put_vectors
from pelton_engine.core.request import Request
from pelton_engine.core.rope_switch import RopeSwitch
from pelton_engine.core.scheduler import Scheduler
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.speculator import Speculation
from pelton_engine.grammar.client import Grammars

_COMPILE_WAIT = 0.002  # seconds that a step waits for a grammar when it has nothing else to do
_COPY_WAIT = 0.002  # and for a copy


class Loop:
    def __init__(
        self,
        runner: StepRunner,
        grammars: Grammars,
        prefix_cache: bool = True,
        speculation: Speculation | None = None,
    ) -> None:
        self.frozen = False  # requests stand still, though they can be cancelled
        self.on_admission: Callable[[], None] = lambda: None  # before a step that may take long
        self._runner = runner
        self._grammars = grammars
        self._speculates = speculation is not None
        self._scheduler = Scheduler(runner.capacity, prefix_cache, speculation)
        short_tokens = runner.capacity.short_rope_tokens
        self._rope_switch = RopeSwitch(short_tokens) if short_tokens else None
        self._in_flight: LaunchedStep | None = None
        self._compiling: dict[int, Request] = {}
        self._is_stalled = False  # the last step had requests, but nothing to launch or to commit
        self._ends: list[Output] = []  # of requests that ended between steps

    @property
    def idle(self) -> bool:
        return self._scheduler.idle and not self._compiling and not self._ends

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def add(self, request: Request) -> None:
        if request.constraint:
            self._compiling[request.id] = request
            self._grammars.compile(request, tell_forced=self._speculates)
        else:
            self._schedule(request)

    def cancel(self, request_id: int) -> None:
        self._stop(request_id, FinishReason.CANCELLED)

    def abandon(self) -> None:
        """Makes the loop idle with no further output, even if its last step was interrupted."""
        for request_id in [*self._compiling, *self._scheduler.abandon()]:
            self._grammars.release(request_id)
        if self._rope_switch:
            self._rope_switch.abandon()
        self._compiling.clear()
        self._ends.clear()
        self._in_flight = None

    def clear_cache(self) -> None:
        """Of a loop with no request, whose runner has stopped its copies."""
        self._scheduler.clear_cache()
        self._in_flight = None

    def step(self) -> StepOutputs:
        """Launches step N+1, then waits for step N and returns what is new."""
        if self._grammars.in_use:
            self._take_grammar_news()
        copier, tiers = self._runner.copier, self._scheduler.tiers
        if copier and tiers.is_copying:
            tiers.finish(copier.finished(_COPY_WAIT if self._is_stalled else 0))
        launched = self._launch()
        previous, self._in_flight = self._in_flight, launched
        if not self._runner.capacity.overlaps:  # it has run, so its tokens need not wait a step
            previous, self._in_flight = launched, None
        outputs = self._commit(previous.wait()) if previous else StepOutputs()
        if self._rope_switch:
            for request in self._rope_switch.second_parts(outputs):
                self._schedule(request)
        if self._grammars.in_use:
            for output in outputs.others:
                if output.end:
                    self._grammars.release(output.request_id)
            self._grammars.advance(outputs)
        if previous and not launched:  # the plan may have needed that result, for its drafts
            self._in_flight = self._launch()
        if self._scheduler.idle:
            self._start_copies()
        self._is_stalled = not (previous or launched or self._scheduler.idle)
        outputs.others += self._ends
        self._ends.clear()
        return outputs

    def _commit(self, result: StepResult) -> StepOutputs:
        outputs = self._scheduler.commit(result)
        if result.vectors:
            put_vectors(outputs, result.vectors)
        return outputs

    def _launch(self) -> LaunchedStep | None:
        plan = None if self.frozen else self._scheduler.plan()
        self._start_copies()
        if plan and plan.admissions and not self._runner.capacity.overlaps:
            self.on_admission()
        return self._runner.launch(plan) if plan else None

    def _start_copies(self) -> None:
        copier, scheduler = self._runner.copier, self._scheduler
        if copier and (copies := scheduler.tiers.copies(scheduler.idle)):
            copier.start(copies)

    def _take_grammar_news(self) -> None:
        timeout = _COMPILE_WAIT if self._scheduler.idle and not self._ends else 0
        for request_id, failure in self._grammars.news(timeout).items():
            if failure:
                self._stop(request_id, *failure)
            else:
                self._schedule(self._compiling.pop(request_id))

    def _schedule(self, request: Request) -> None:
        if self._rope_switch:
            request = self._rope_switch.first_part(request)
        if end := self._scheduler.add(request):
            self._end_between_steps(end)

    def _stop(
        self, request_id: int, reason: FinishReason, error: str = "", transient: bool = False
    ) -> None:
        request = self._compiling.pop(request_id, None)
        if sequence := Sequence(request) if request else self._scheduler.cancel(request_id):
            self._end_between_steps(Output(request_id, end=sequence.end(reason, error, transient)))

    def _end_between_steps(self, output: Output) -> None:
        self._grammars.release(output.request_id)
        self._ends.append(self._rope_switch.finish(output) if self._rope_switch else output)
