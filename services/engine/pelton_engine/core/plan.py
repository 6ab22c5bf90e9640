"""The plain data that passes between the scheduler and a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pelton_engine.core.copies import Copier, TierSizes
from pelton_engine.core.request import Request
from pelton_engine.core.vision.tower import TowerCapacity, TowerWork

if TYPE_CHECKING:
    from pelton_engine.core.cache.group import CacheGroup

PAGE_TOKENS = 16
MAX_DRAFTS = 15  # in a span
PENDING = -1  # in a span: the slot's latest sample, or after that its drafts, still on the device
FAILED = -1  # in a result: the row's logits were not finite
LATE = -2  # in a result: the row's grammar mask was not ready, so nothing was sampled


class Span(NamedTuple):
    """Consecutive tokens of one sequence. A tuple, because a step builds hundreds of them.

    A logit row whose next position lies in the prompt is scored against it; any other is sampled.
    """

    slot: int  # the sequence's row in the runner's tables
    start: int  # position of tokens[0]
    tokens: Sequence[int]
    new_pages: Sequence[int]  # appended to the slot's block table
    logit_rows: int  # trailing positions that need logits; 0 mid-prompt


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes a slot, whose block table starts again from empty."""

    slot: int
    request: Request
    output_ids: Sequence[int]  # generated so far: not empty after preemption or resuming


class Proposals(NamedTuple):
    """After the step, the device drafts so many tokens for each of these spans, for the next."""

    drafts: int = 0
    spans: Sequence[int] = ()


NO_PROPOSALS = Proposals()


@dataclass(frozen=True, slots=True)
class StepPlan:
    step: int
    spans: Sequence[Span]  # one per slot at most; within the token budget, but for uncut images
    admissions: Sequence[Admission] = ()
    drafted: Sequence[Span] = ()  # those of `spans` whose tokens after the first are drafts
    groups: Sequence[object] = ()  # what each of the capacity's groups laid out
    proposals: Proposals = NO_PROPOSALS
    tower: TowerWork | None = None


class TokenLogprobs(NamedTuple):
    token_id: int
    logprob: float
    top_token_ids: Sequence[int]  # likeliest first
    top_logprobs: Sequence[float]


def lone_entry(token_id: int, logprob: float) -> TokenLogprobs:
    return TokenLogprobs(token_id, logprob, [], [])


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step produced. All are indexed by a span's place in its plan."""

    tokens: Sequence[Sequence[int]]  # one per sampled row
    logprobs: Mapping[int, Sequence[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: Mapping[int, Sequence[TokenLogprobs]] = field(default_factory=dict)
    # In place of `logprobs`, for a span that samples one token and wants no alternatives.
    lone_logprobs: Mapping[int, float] = field(default_factory=dict)
    # By slot, not by span: what the step's PENDING drafts were.
    proposed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    vectors: Mapping[int, bytes] = field(default_factory=dict)  # by request ID; see pooling.py


class GroupSize(Protocol):
    """What a runner allocated for a cache group, as plain data."""

    def open(self, capacity: "Capacity", reuses_prefixes: bool) -> "CacheGroup": ...


class DrafterCapacity(NamedTuple):
    """Of a drafter on the device."""

    most: int  # drafts for a sequence in a step
    pass_cost: float  # at least, as a share of an empty step
    drafts_in_one_pass: bool


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a runner allocated, which the scheduler must stay within."""

    pages: int  # numbered from 0
    slots: int
    max_context: int
    step_tokens: int  # the token budget of a step
    shared_step_tokens: int  # the budget while any sequence decodes; it bounds their token gap
    overlaps: bool = True  # False if a launch returns only once its step has run
    sampled_rows: int | None = None  # the most in a step; None is one per slot
    row_cost: float = 0.0  # the least time that a token adds to a step, as a share of an empty one
    token_depth: int | None = None  # a prompt token counts once more for each so many before it
    groups: Sequence[GroupSize] = ()  # beside the full pages
    short_rope_tokens: int = 0  # the longest text that has a RoPE table of its own, if any has
    drafter: DrafterCapacity | None = None
    tower: TowerCapacity | None = None
    tiers: TierSizes = field(default_factory=TierSizes)

    @property
    def longest_span(self) -> int:
        return max(self.step_tokens, self.tower.uncut_tokens if self.tower else 0)


class LaunchedStep(Protocol):
    def wait(self) -> StepResult: ...


class StepRunner(Protocol):
    """Steps run in launch order, and at most two are launched and not yet waited for."""

    capacity: Capacity

    @property
    def copier(self) -> Copier | None:
        """If there is a tier below the device."""

    def launch(self, plan: StepPlan) -> LaunchedStep: ...
