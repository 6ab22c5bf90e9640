"""The one place where requests are checked, whichever way they come in."""

import random
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from pelton_engine.core.keywords import suggesting_keywords
from pelton_engine.core.request import Constraint, Request, Sampling
from pelton_engine.core.vision.image import Image, ImageRules

MAX_TOP_LOGPROBS = 20
MAX_LOGPROB_TOKENS = 128
MAX_BIAS_ENTRIES = 4096
MAX_CHECKPOINT_BIASES = 2048
MAX_STOP_TOKENS = 1024
MAX_SALT_LENGTH = 1024
MAX_CONSTRAINT_LENGTH = 1 << 20
_MAX_TEMPERATURE = 1e6
_GREEDY_BELOW = 1e-8  # dividing by less could overflow, and would change nothing else
_seeds = random.SystemRandom()


class InvalidRequest(ValueError):
    """The message names the field, the value given and the limit."""


@suggesting_keywords
@dataclass(frozen=True, slots=True)
class SamplingParams:
    """What a caller asks for, as in the protocol. None takes the checkpoint's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    lark_grammar: str | None = None
    priority: int = 0
    predicted_token_ids: Sequence[int] = ()
    logprob_token_ids: Sequence[int] = ()
    logprobs_after_temperature: bool = False


@dataclass(frozen=True, slots=True)
class RequestChecker:
    vocab_size: int
    max_context: int  # which an empty pool can hold
    end_ids: frozenset[int] = frozenset()
    defaults: Sampling = field(default_factory=Sampling)
    image_rules: ImageRules | None = None  # None: no tower is loaded

    def check(
        self,
        request_id: int,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        cache_salt: str = "",
        output_ids: Sequence[int] = (),
        images: Iterable[Image] = (),
    ) -> Request:
        """Returns a request that the scheduler can finish, or raises InvalidRequest."""
        max_tokens = self._max_tokens(len(prompt_ids), params.max_tokens)
        check_size("output_ids", output_ids, max_tokens)
        check_size("cache_salt", cache_salt, MAX_SALT_LENGTH)
        check_size("stop_token_ids", params.stop_token_ids, MAX_STOP_TOKENS)
        check_size("predicted_token_ids", params.predicted_token_ids, self.max_context)
        end_ids = frozenset(self._token_ids("stop_token_ids", params.stop_token_ids))
        if not params.ignore_eos:
            end_ids |= self.end_ids
        if params.min_tokens and len(end_ids) == self.vocab_size:
            raise InvalidRequest("min_tokens cannot be met: stop_token_ids holds every token")
        prompt_ids = self._token_ids("prompt_ids", prompt_ids)
        return Request(
            id=request_id,
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            sampling=self._sampling(params, max_tokens),
            end_ids=end_ids,
            cache_salt=cache_salt,
            output_ids=self._token_ids("output_ids", output_ids),
            constraint=_constraint(params, self.end_ids),
            priority=check_whole("priority", params.priority, 2**63 - 1, low=-(2**63)),
            predicted_ids=self._token_ids("predicted_token_ids", params.predicted_token_ids),
            images=self._images(images, prompt_ids),
        )

    def _images(self, images: Iterable[Image], prompt_ids: Sequence[int]) -> tuple[Image, ...]:
        checked: list[Image] = []
        for index, image in enumerate(images):
            if not self.image_rules:
                raise InvalidRequest("the request has images, but no vision tower is loaded")
            if fault := self.image_rules.fault(image, prompt_ids, checked[-1].end if index else 0):
                raise InvalidRequest(f"images[{index}] {fault}")
            checked.append(image.with_digest())
        return tuple(checked)

    def _max_tokens(self, prompt_tokens: int, wanted: int | None) -> int:
        if not prompt_tokens:
            raise InvalidRequest("the prompt has 0 tokens, but needs at least 1")
        room = self.max_context - prompt_tokens
        if wanted is None:
            if room < 1:
                raise InvalidRequest(
                    f"the prompt is too long: its {prompt_tokens} tokens leave no room for "
                    f"output in the context of {self.max_context}"
                )
            return room
        if check_whole("max_tokens", wanted, 2**32 - 1) > room:
            raise InvalidRequest(
                f"the request is too long: {prompt_tokens} prompt tokens plus max_tokens "
                f"{wanted} exceed the context of {self.max_context}"
            )
        return int(wanted)

    def _sampling(self, params: SamplingParams, max_tokens: int) -> Sampling:
        def number(name: str, low: float, high: float) -> float:
            value = getattr(params, name)
            default: float = getattr(self.defaults, name)
            return default if value is None else _number(name, value, low, high)

        def whole(name: str, high: int) -> int | None:
            value = getattr(params, name)
            return None if value is None else check_whole(name, value, high)

        temperature = number("temperature", 0, _MAX_TEMPERATURE)
        temperature = temperature if temperature >= _GREEDY_BELOW else 0.0
        top_k, seed = whole("top_k", 2**32 - 1), whole("seed", 2**64 - 1)
        top_k = self.defaults.top_k if top_k is None else top_k
        min_tokens = check_whole("min_tokens", params.min_tokens, max_tokens)
        return Sampling(
            temperature=temperature,
            top_k=top_k if top_k < self.vocab_size else 0,
            top_p=number("top_p", 0, 1),
            min_p=number("min_p", 0, 1),
            seed=_seeds.getrandbits(53) if seed is None else seed,
            repetition_penalty=number("repetition_penalty", 0.001, 1000),
            presence_penalty=number("presence_penalty", -2, 2),
            frequency_penalty=number("frequency_penalty", -2, 2),
            logit_bias=self._logit_bias(params.logit_bias),
            min_tokens=min_tokens or min(self.defaults.min_tokens, max_tokens),
            banned_first=self.defaults.banned_first,
            logprobs=whole("logprobs", min(MAX_TOP_LOGPROBS, self.vocab_size)),
            logprob_token_ids=self._logprob_token_ids(params),
            logprobs_temperature=(temperature or 1.0) if params.logprobs_after_temperature else 1.0,
            prompt_logprobs=whole("prompt_logprobs", min(MAX_TOP_LOGPROBS, self.vocab_size)),
        )

    def _logprob_token_ids(self, params: SamplingParams) -> tuple[int, ...]:
        check_size("logprob_token_ids", params.logprob_token_ids, MAX_LOGPROB_TOKENS)
        ids = tuple(self._token_ids("logprob_token_ids", params.logprob_token_ids))
        if ids and params.logprobs is None:
            raise InvalidRequest("logprob_token_ids needs logprobs to be set")
        return ids

    def _logit_bias(self, bias: Mapping[int, float]) -> dict[int, float]:
        check_size("logit_bias", bias, MAX_BIAS_ENTRIES)
        tokens = self._token_ids("logit_bias", list(bias))
        total = dict(self.defaults.logit_bias)  # a token that the checkpoint suppresses stays so
        for token in tokens:
            own = _number(f"logit_bias[{token}]", bias[token], -100, 100)
            total[token] = total.get(token, 0.0) + own
        return total

    def _token_ids(self, name: str, ids: Sequence[int]) -> "array[int]":
        try:
            unsigned = array("I", ids)
            if max(unsigned, default=0) < self.vocab_size:
                return array("i", unsigned.tobytes())
        except (OverflowError, TypeError):
            pass
        stray = next(
            token for token in ids if not (_is_whole(token) and 0 <= token < self.vocab_size)
        )
        raise InvalidRequest(
            f"{name} holds {stray!r}, which is outside the vocabulary of {self.vocab_size} tokens"
        )


def _constraint(params: SamplingParams, end_ids: frozenset[int]) -> Constraint | None:
    found = None
    for kind in ("json_schema", "regex", "lark_grammar"):
        text = getattr(params, kind)
        if text is None:
            continue
        if found:
            raise InvalidRequest(f"{found.kind} and {kind} are both set, but only one may be")
        if not isinstance(text, str):
            raise InvalidRequest(f"{kind} is a {type(text).__name__}, but must be a string")
        check_size(kind, text, MAX_CONSTRAINT_LENGTH)
        found = Constraint(kind, text, end_ids)
    return found


def _is_whole(value: object) -> bool:
    return isinstance(value, (int, Integral))


def check_whole(name: str, value: int, high: int, low: int = 0) -> int:
    if not _is_whole(value) or not low <= value <= high:
        raise InvalidRequest(
            f"{name} is {value!r}, but must be a whole number from {low} to {high}"
        )
    return int(value)


def _number(name: str, value: float, low: float, high: float) -> float:
    if not isinstance(value, (float, Real)):
        raise InvalidRequest(f"{name} is {value!r}, but must be a number")
    if not low <= value <= high:  # also true of NaN
        raise InvalidRequest(f"{name} is {value:.7g}, but must be from {low:g} to {high:g}")
    return float(value)


def check_size(name: str, values: Collection[object], limit: int) -> None:
    if len(values) > limit:
        raise InvalidRequest(f"{name} has length {len(values)}, but the limit is {limit}")
