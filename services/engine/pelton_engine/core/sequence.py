"""The scheduler's record of one request: its tokens, and how many of them are computed."""

from array import array
from itertools import count

from pelton_engine.core.output import Costs, End, FinishReason
from pelton_engine.core.plan import PAGE_TOKENS, TokenLogprobs
from pelton_engine.core.request import Request
from pelton_engine.core.vision.image import first_difference

NO_SLOT = -1
arrivals = count(1)


class Sequence:
    __slots__ = (
        "__weakref__",
        "cached_scores",
        "cached_tokens",
        "computed",
        "costs",
        "ended",
        "final_position",
        "keys",
        "order",
        "pages",
        "priority",
        "published",
        "request",
        "scored",
        "slot",
        "started",
        "tokens",
    )

    def __init__(self, request: Request) -> None:
        self.request = request
        self.priority = request.priority
        # The lowest is first in line.
        self.order: tuple[int, ...] = (request.priority, request.arrival or next(arrivals))
        self.tokens = array("i", request.prompt_ids)  # then each output, once it is read back
        self.tokens.extend(request.output_ids)
        # Of the last token that max_tokens allows. Nothing follows it, so it is never computed.
        self.final_position = len(request.prompt_ids) + request.max_tokens - 1
        self.computed = 0  # positions whose KV is cached, written or in a launched step
        wants_scores = request.sampling.prompt_logprobs is not None and not request.output_ids
        self.scored = 0 if wants_scores else len(request.prompt_ids) - 1  # prompt rows planned
        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.keys: list[bytes] = []  # of its first pages, as far as they were needed
        self.published = 0  # positions in pages that the prefix cache has been offered
        self.cached_tokens = 0
        self.cached_scores: list[TokenLogprobs] = []  # until its first output has carried them
        self.costs = Costs()
        self.started = False
        self.ended = False

    @property
    def computable(self) -> int:
        """How many positions can be computed before another token is sampled."""
        return min(len(self.tokens), self.final_position)

    @property
    def first_logit_row(self) -> int:
        """The first position whose logits are still needed."""
        if self.scored < len(self.request.prompt_ids) - 1:
            return self.scored
        return len(self.tokens) - 1

    @property
    def awaits_all_scores(self) -> bool:
        return self.scored == 0 < len(self.request.prompt_ids) - 1

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache. A row is left to compute, for an output."""
        return len(self.request.prompt_ids) - 2 if self.awaits_all_scores else self.first_logit_row

    @property
    def output_ids(self) -> "array[int]":
        return self.tokens[len(self.request.prompt_ids) :]

    def move_up(self, arrivals: int) -> None:
        priority, arrival = self.order
        self.order = (priority, arrival - arrivals, arrival)

    def common_pages(self, other: "Sequence", known: int, most: int) -> int:
        """How many of its first `most` pages the other has too. The first `known` are the same."""
        if (parting := first_difference(self.request.images, other.request.images)) is not None:
            most = min(most, parting // PAGE_TOKENS)
        while known < most:
            middle = (known + most + 1) // 2
            part = slice(known * PAGE_TOKENS, middle * PAGE_TOKENS)
            if self.tokens[part].tobytes() == other.tokens[part].tobytes():
                known = middle
            else:
                most = middle - 1
        return known

    def finish_reason(self) -> FinishReason | None:
        """Why its tokens so far are all there will be, if they are."""
        has_output = len(self.tokens) > len(self.request.prompt_ids)
        if has_output and self.tokens[-1] in self.request.end_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) > self.final_position else None

    def end(self, reason: FinishReason, error: str = "", transient: bool = False) -> End:
        self.ended = True
        prompt_tokens = len(self.request.prompt_ids)
        return End(
            reason=reason,
            prompt_tokens=prompt_tokens,
            completion_tokens=len(self.tokens) - prompt_tokens,
            cached_tokens=self.cached_tokens,
            seed=self.request.sampling.seed,
            error=error,
            transient=transient,
            costs=self.costs,
        )
