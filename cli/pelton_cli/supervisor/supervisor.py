"""Start a server's processes, restart those that die or freeze, and stop them in order."""

import logging
import signal
import socket
import time
from collections.abc import Callable, Sequence
from selectors import EVENT_READ, DefaultSelector
from typing import Any, NamedTuple

from pelton_common.children import BEAT_SECONDS, LEAVING_SIGNAL, ChildProcess
from pelton_common.errors import StartupError

log = logging.getLogger(__name__)

_MAX_RESTARTS = 5  # in a row
_STABLE_SECONDS = 10.0  # a child that served for this long starts a new count
_FIRST_BACKOFF_SECONDS = 0.1
_FROZEN_SECONDS = 30.0
_INTERRUPT_SECONDS = 3.0


class Keep(NamedTuple):
    """A child reports this to have a value handed to its successor."""

    value: Any


class Child:
    """A function run in a process of its own.

    It gets a function that reports a value to the parent, and what its predecessor kept, or None.
    """

    def __init__(self, name: str, target: Callable[[Callable[[Any], None], Any], None]) -> None:
        self.name = name
        self.report: Any = None  # the latest; the first says that the child is up
        self.process: ChildProcess | None = None  # None while it is not running
        self.start_at: float | None = 0.0
        self._target = target
        self._kept: Any = None
        self._restarts = 0

    def start(self, log_format: str) -> None:
        self.process = ChildProcess(self.name, "pelton_cli.supervisor.child")
        self.process.send((self._target, self._kept, log_format))
        self.start_at = None
        self._up_since: float | None = None
        self._failure = ""
        self._has_spoken = False

    def fileno(self) -> int:
        return self._running.channel.fileno()

    def receive(self) -> bool:
        """Take what it has sent. False means that the process has ended."""
        try:
            messages = self._running.receive()
        except ConnectionError:
            return False
        self._has_spoken = True
        for message in messages:
            if isinstance(message, StartupError):
                self._failure = str(message)
            elif isinstance(message, Keep):
                self._kept = message.value
            else:
                self.report, self._up_since = message, self._up_since or time.monotonic()
        return True

    def count_beat(self) -> None:
        if self._running.count_beat() >= _FROZEN_SECONDS:
            self._failure = f"{self.name} is frozen"
            self._running.signal(signal.SIGKILL)

    def ask_to_stop(self, number: int) -> None:
        """One that is still starting Python has nothing to finish, and would print a traceback."""
        self._running.signal(number if self._has_spoken else signal.SIGKILL)

    def warn_of_stop(self) -> None:
        if self._has_spoken:
            self._running.signal(LEAVING_SIGNAL)

    def reap(self) -> str:
        """End the process and all that it started, and return why it ended."""
        cause, self.process = self._running.end(), None
        return self._failure or cause

    def plan_restart(self, cause: str) -> None:
        if self.report is None:  # it has never worked, so another try would fail the same way
            raise StartupError(cause)
        if self._up_since and time.monotonic() - self._up_since > _STABLE_SECONDS:
            self._restarts = 0
        if self._restarts == _MAX_RESTARTS:
            raise StartupError(f"{cause}; giving up after {_MAX_RESTARTS} restarts in a row")
        delay = _FIRST_BACKOFF_SECONDS * 2**self._restarts
        log.warning("%s; restarting it in %g s", cause, delay)
        self._restarts += 1
        self.start_at = time.monotonic() + delay

    @property
    def _running(self) -> ChildProcess:
        assert self.process is not None
        return self.process


class Supervisor:
    def __init__(self, tiers: Sequence[Sequence[Child]], log_format: str, grace: float) -> None:
        """All tiers start at once, and stop last to first. SIGTERM gives them `grace` seconds."""
        self._tiers = tiers
        self._children = [child for tier in tiers for child in tier]
        self._log_format = log_format
        self._grace = grace
        self._signals: list[int] = []
        self._alarm, self._alarm_input = socket.socketpair()  # a signal ends a wait through it

    def run(self, on_news: Callable[[], None]) -> None:
        """Return after a signal. Raise StartupError if a child cannot be kept running."""
        self._alarm_input.setblocking(False)
        signal.set_wakeup_fd(self._alarm_input.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        try:
            self._keep_running(on_news)
        finally:
            self._stop()

    def _keep_running(self, on_news: Callable[[], None]) -> None:
        next_beat = time.monotonic() + BEAT_SECONDS
        while not self._signals:
            now = time.monotonic()
            for child in self._children:
                if child.start_at is not None and child.start_at <= now:
                    child.start(self._log_format)
                elif child.process and next_beat <= now:
                    child.count_beat()
            if next_beat <= now:
                next_beat = now + BEAT_SECONDS
            starts = [child.start_at for child in self._children if child.start_at is not None]
            for child in self._wait(min([next_beat, *starts])):
                cause = child.reap()
                if not self._signals:
                    child.plan_restart(cause)
            on_news()

    def _stop(self) -> None:
        """SIGTERM drains. SIGINT or a failure does not, and a further SIGINT kills."""
        draining = self._signals[:1] == [signal.SIGTERM]
        deadline = time.monotonic() + (self._grace if draining else _INTERRUPT_SECONDS)
        for index, tier in reversed(list(enumerate(self._tiers))):
            for child in _running(tier):
                child.ask_to_stop(signal.SIGTERM if draining else signal.SIGINT)
            while _running(tier) and time.monotonic() < deadline and not self._hurried():
                # So that a paused engine lets the workers finish. Repeated, as it may be starting.
                for child in _running([each for below in self._tiers[:index] for each in below]):
                    child.warn_of_stop()
                for child in self._wait(deadline):
                    child.reap()
        for child in _running(self._children):
            child.reap()

    def _hurried(self) -> bool:
        return signal.SIGINT in self._signals[1:]

    def _wait(self, until: float) -> list[Child]:
        """Wait for messages or a signal, and return the children that have ended."""
        running = _running(self._children)
        with DefaultSelector() as selector:
            selector.register(self._alarm, EVENT_READ)
            for child in running:
                selector.register(child, EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(until - time.monotonic())]
        if self._alarm in ready:
            self._alarm.recv(64)
        return [child for child in running if child in ready and not child.receive()]


def _running(children: Sequence[Child]) -> list[Child]:
    return [child for child in children if child.process]
