"""What the engine reports about its requests and itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from pelton_engine.core.plan import TokenLogprobs, lone_entry


class FinishReason(Enum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    REFUSED = "refused"  # the request is at fault
    ERROR = "error"  # the model or the engine is


class Miss(NamedTuple):
    """Why no more of a prompt came from the cache."""

    cause: str  # new, changed, evicted or incomplete
    token: int  # the first that it concerns


@dataclass(slots=True)
class Costs:
    """What only the scheduler sees of a request. None of it is part of the result."""

    miss: Miss | None = field(default=None, compare=False)
    prefilled_tokens: int = field(default=0, compare=False)
    drafted_tokens: int = field(default=0, compare=False)
    accepted_draft_tokens: int = field(default=0, compare=False)
    # When each preemption began, and when it ended unless it is the last. By time.monotonic.
    preemption_times: list[float] = field(default_factory=list, compare=False)


class End(NamedTuple):
    """The last word on a request. Every request gets exactly one."""

    reason: FinishReason
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    seed: int = 0
    error: str = ""
    transient: bool = False  # of an error: the same request may succeed if it is sent again
    costs: Costs = Costs()


class Output(NamedTuple):
    """What is new for one request."""

    request_id: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    end: End | None = None
    vectors: bytes = b""  # with the end of a request that pools: float32, text after text


class Started(NamedTuple):
    """A request has been through its first step."""

    request_id: int
    at: float  # by time.monotonic, which all of a machine's processes share
    cached_tokens: int


@dataclass(slots=True)
class StepOutputs:
    """The outputs of one step. Most are one bare token, and flat columns carry those cheaply."""

    request_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, float] = field(default_factory=dict)  # by request ID, of those tokens
    others: list[Output] = field(default_factory=list)
    started: list[Started] = field(default_factory=list)

    def __iter__(self) -> Iterator[Output]:
        for request_id, token in zip(self.request_ids, self.token_ids, strict=True):
            if request_id in self.logprobs:
                yield Output(request_id, (token,), [lone_entry(token, self.logprobs[request_id])])
            else:
                yield Output(request_id, (token,))
        yield from self.others


class TierLoad(NamedTuple):
    name: str
    capacity_bytes: int
    stored_bytes: int
    hit_tokens: int
    evicted_bytes: int


class Load(NamedTuple):
    running: int = 0
    used_pages: int = 0
    preemptions: int = 0
    prefilled_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    tiers: Sequence[TierLoad] = ()
    is_saving: bool = False  # the disk tier has yet to get some of the cache
