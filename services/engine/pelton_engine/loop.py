"""Drives a runner with the scheduler, launching each step before the last is read back."""

from pelton_engine.core.output import Load, Output, StepOutputs
from pelton_engine.core.plan import LaunchedStep, StepRunner
from pelton_engine.core.request import Request
from pelton_engine.core.scheduler import Scheduler


class Loop:
    def __init__(self, runner: StepRunner, prefix_cache: bool = True) -> None:
        self._runner = runner
        self._scheduler = Scheduler(runner.capacity, prefix_cache)
        self._in_flight: LaunchedStep | None = None
        self._ends: list[Output] = []  # of requests that ended between steps

    @property
    def idle(self) -> bool:
        return self._scheduler.idle and not self._ends

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def add(self, request: Request) -> None:
        if end := self._scheduler.add(request):
            self._ends.append(end)

    def cancel(self, request_id: int) -> None:
        if end := self._scheduler.cancel(request_id):
            self._ends.append(end)

    def step(self) -> StepOutputs:
        """Launches step N+1, then waits for step N and returns what is new."""
        plan = self._scheduler.plan()
        launched = self._runner.launch(plan) if plan else None
        previous, self._in_flight = self._in_flight, launched
        if not self._runner.capacity.overlaps:  # it has run, so its tokens need not wait a step
            previous, self._in_flight = launched, None
        outputs = self._scheduler.commit(previous.wait()) if previous else StepOutputs()
        outputs.others += self._ends
        self._ends.clear()
        return outputs
