"""Compiles constraints and follows each request through its own."""

import json
import threading
from collections import deque
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pelton_common.checkpoint import read_json
from pelton_common.json_text import parse_json
from pelton_engine.core.request import Constraint
from pelton_engine.grammar.messages import Compile, VocabularySource
from pelton_engine.grammar.trial import check_cost

MAX_SCHEMA_DEPTH = 100
_ERROR_LENGTH = 300
_SPARES = 64
_SPARE_TOKENS = 4096  # a lexer only grows, and llguidance limits its size
# Unbounded, a model that favours whitespace would never reach the next value.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
# Sets of tokens that a mask can allow at a stroke. llguidance's own have only the lengths 10 and
# 30, which leaves much of the vocabulary to be walked towards the end of a bounded string.
_STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_STRING_CHARACTER}{{1,{length}}}" for length in (*range(1, 11), 12, 16, 30)),
    f"{_STRING_CHARACTER}+",
]


@dataclass(slots=True, eq=False)
class _Compiled:
    """Copies of a state share its lexer, which gets quicker with use but is behind a lock.

    So it serves one request at a time, and is then kept for the next with the same constraint.
    """

    constraint: Constraint
    first_state: LLMatcher
    tokens: int = 0  # that it has served


@dataclass(slots=True)
class Matcher:
    compiled: _Compiled
    state: LLMatcher
    position: int  # of the next token
    may_end_from: int  # the first position that min_tokens allows an end token at
    end_ids: frozenset[int]

    def consume(self, token: int) -> None:
        self.state.consume_token(token)
        self.position += 1
        self.compiled.tokens += 1

    def next_mask(self) -> bytes:
        """A bit per token. Raises ValueError if none can follow."""
        mask = self.state.compute_bitmask()
        if self.state.is_error():
            raise ValueError(_reason(self.state))
        if self.position < self.may_end_from:
            return _forbid_unless_forced(mask, self.end_ids)
        return mask


class Matchers:
    def __init__(self, source: VocabularySource) -> None:
        if not source.end_ids:
            raise ValueError("the checkpoint declares no end token")
        saved = read_json(source.folder / "tokenizer.json") | {"padding": None, "truncation": None}
        end_ids = sorted(source.end_ids)
        self._tokenizer = LLTokenizer(json.dumps(saved), source.size, end_ids, _SLICES)
        self._spares: deque[_Compiled] = deque(maxlen=_SPARES)
        self._lending = threading.Lock()

    def start(self, request: Compile) -> Matcher:
        """Raises ValueError with the reason. It may take a second, mostly without the GIL."""
        compiled = self._take_spare(request.constraint) or self._compile(request.constraint)
        state = compiled.first_state.deep_copy()
        if request.output_ids and not state.consume_tokens(list(request.output_ids)):
            raise ValueError("output_ids do not match it")
        compiled.tokens += len(request.output_ids)
        position = request.prompt_tokens + len(request.output_ids)
        may_end_from = request.prompt_tokens + request.min_tokens
        return Matcher(compiled, state, position, may_end_from, request.end_ids)

    def finish(self, matcher: Matcher) -> None:
        if matcher.compiled.tokens < _SPARE_TOKENS and not matcher.state.is_error():
            with self._lending:
                self._spares.appendleft(matcher.compiled)

    def _take_spare(self, constraint: Constraint) -> _Compiled | None:
        with self._lending:
            spare = next((each for each in self._spares if each.constraint == constraint), None)
            if spare:
                self._spares.remove(spare)
            return spare

    def _compile(self, constraint: Constraint) -> _Compiled:
        limits = LLParserLimits(verbose_errors=False)
        state = LLMatcher(self._tokenizer, _grammar(constraint), log_level=0, limits=limits)
        state.compute_bitmask()  # which fails if nothing at all matches
        if state.is_error():
            raise ValueError(_reason(state))
        return _Compiled(constraint, state)


@lru_cache(maxsize=32)
def _grammar(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        schema = _checked_schema(constraint.text)
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": _WHITESPACE})
    elif constraint.kind == "regex":
        grammar = LLMatcher.grammar_from_regex(constraint.text)
    else:
        grammar = LLMatcher.grammar_from_lark(constraint.text)
    check_cost(grammar)
    return grammar


def _checked_schema(text: str) -> str:
    try:
        schema = parse_json(text, MAX_SCHEMA_DEPTH)
    except ValueError as error:
        raise ValueError(f"it is {error}") from None
    if schema is True:
        return "{}"
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    return text


def _reason(state: LLMatcher) -> str:
    if state.get_error().startswith("NoExtensionBias"):
        return "no token can continue it"
    return " ".join(state.get_error().removesuffix("<non-verbose/>").split())[:_ERROR_LENGTH]


def _forbid_unless_forced(mask: bytes, tokens: frozenset[int]) -> bytes:
    """min_tokens gives way to a grammar that is complete."""
    narrowed = bytearray(mask)
    for token in tokens:
        narrowed[token // 8] &= ~(1 << token % 8)
    return mask if narrowed == bytes(len(mask)) else bytes(narrowed)
