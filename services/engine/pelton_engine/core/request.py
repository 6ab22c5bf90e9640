"""A request that has passed the checker: every value is in range and every default is filled in."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pelton_engine.core.vision.image import Image


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one request's tokens are chosen and reported."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # below 2**64
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    banned_first: Sequence[int] = ()  # tokens that may not begin the output
    logprobs: int | None = None  # how many alternatives; None reports nothing
    logprob_token_ids: Sequence[int] = ()  # if any, the alternatives in place of the likeliest
    logprobs_temperature: float = 1.0  # divides the logits for `logprobs`
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Constraint(NamedTuple):
    kind: str  # json_schema, regex or lark_grammar
    text: str
    end_ids: frozenset[int]  # the checkpoint's own, which may follow a complete match


class Pooling(NamedTuple):
    """Of a request that gets vectors or scores. Its prompt is whole texts, back to back."""

    lengths: Sequence[int] = ()
    second_starts: Sequence[int] = ()  # in each text, the first token of the second type
    skipped_tokens: int = 0  # that begin each text, and are not pooled
    dimensions: int = 0  # that each vector is cut to; 0 is all


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt_ids: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    end_ids: frozenset[int] = frozenset()  # every token that stops this request
    cache_salt: str = ""
    output_ids: Sequence[int] = ()  # already generated, when the request is resumed
    constraint: Constraint | None = None  # the loop compiles it before the scheduler sees it
    priority: int = 0  # lower runs first
    predicted_ids: Sequence[int] = ()  # what the caller expects the output to resemble
    call: Hashable = None  # if set, the same for the completions of one call
    adapter: int = -1  # its LoRA slot; -1 is none
    arrival: int = 0  # if set, the place in line that it keeps from an earlier part
    short_rope: bool = False  # it takes RoPE's table for short texts
    images: Sequence[Image] = ()  # in the prompt's order
    pooling: Pooling | None = None
