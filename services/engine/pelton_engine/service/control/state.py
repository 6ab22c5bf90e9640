"""The one state of the engine. Health, admission, the watchdog and shutdown all read it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from pelton_common.errors import Code, RequestError


class State(Enum):
    LOADING = "loading"
    SERVING = "serving"
    PAUSED = "paused"
    UPDATING = "updating"
    LOST = "lost"
    DRAINING = "draining"


@dataclass(frozen=True, slots=True)
class Status:
    """Several of these can hold at once. `state` says which of them a new request meets."""

    loaded: bool = False  # the model, and whatever the journal names
    lost: str = ""  # why a restart has not restored the weights
    paused: bool = False
    pauses_waiting: int = 0  # for their turn; they hold new requests already
    updating: bool = False
    replacing: str | None = None  # an adapter that is about to be written over
    finishing: bool = False  # a change waits for running requests, so no pause may stop them
    leaving: bool = False  # a shutdown is near, so no pause may hold a request
    draining: bool = False

    @property
    def state(self) -> State:
        if self.draining:
            return State.DRAINING
        if not self.loaded:
            return State.LOADING
        if self.lost:
            return State.LOST
        if self.updating:
            return State.UPDATING
        if (self.paused or self.pauses_waiting) and not self.leaving:
            return State.PAUSED
        return State.SERVING

    @property
    def refusal(self) -> RequestError | None:
        """What a new request gets. With none, it is served, now or after a wait."""
        reasons = {
            State.LOADING: "the engine is still loading",
            State.LOST: self.lost,
            State.DRAINING: "the engine is shutting down",
        }
        reason = reasons.get(self.state)
        return RequestError(reason, Code.UNAVAILABLE) if reason else None

    @property
    def healthy(self) -> bool:
        return self.refusal is None

    @property
    def frozen(self) -> bool:
        """Whether the running requests stand still."""
        return self.paused and not (self.finishing or self.leaving)

    def holds(self, adapter: str) -> bool:
        """Whether a request that was accepted must wait before it runs."""
        return self.updating or self.state is State.PAUSED or adapter == self.replacing


class StateMachine:
    def __init__(self) -> None:
        self.status = Status()
        self.listeners: list[Callable[[], None]] = []

    def change(self, **facts: Any) -> None:
        before, self.status = self.status, replace(self.status, **facts)
        if self.status != before:
            for listener in self.listeners:
                listener()
