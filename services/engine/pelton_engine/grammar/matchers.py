"""Compiles constraints and follows each request through its own."""

import json
import os
import threading
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from pelton_common.checkpoint import read_json
from pelton_engine.core.request import Constraint
from pelton_engine.grammar.messages import Advance, Compile, Masks
from pelton_engine.grammar.trial import check_cost
from pelton_engine.model.generation import read_generation_config

MAX_SCHEMA_DEPTH = 100
_ERROR_LENGTH = 300
_MASK_THREADS = 12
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
    tokens_owed: int  # until min_tokens is met
    end_ids: frozenset[int]


class Matchers:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        end_ids = sorted(read_generation_config(folder).end_ids)
        if not end_ids:
            raise ValueError("the checkpoint declares no end token")
        vocabulary = read_json(folder / "tokenizer.json") | {"padding": None, "truncation": None}
        self._tokenizer = LLTokenizer(json.dumps(vocabulary), vocab_size, end_ids, _SLICES)
        self._executor = LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))
        self._spares: deque[_Compiled] = deque(maxlen=_SPARES)
        self._lending = threading.Lock()

    def start(self, request: Compile) -> Matcher:
        """Raises ValueError with the reason. It may take a second, mostly without the GIL."""
        compiled = self._take_spare(request.constraint) or self._compile(request.constraint)
        state = compiled.first_state.deep_copy()
        if request.output_ids and not state.consume_tokens(list(request.output_ids)):
            raise ValueError("output_ids do not match it")
        compiled.tokens += len(request.output_ids)
        owed = request.min_tokens - len(request.output_ids)
        return Matcher(compiled, state, owed, request.end_ids)

    def finish(self, matcher: Matcher) -> None:
        if matcher.compiled.tokens < _SPARE_TOKENS and not matcher.state.is_error():
            with self._lending:
                self._spares.appendleft(matcher.compiled)

    def advance(self, matchers: dict[int, Matcher], step: Advance, masks: Masks) -> dict[int, str]:
        """Returns the errors of the matchers that can go no further."""
        for ticket, token in step.sampled:
            matcher = matchers[ticket]
            matcher.state.consume_token(token)
            matcher.tokens_owed -= 1
            matcher.compiled.tokens += 1
        if states := [(matchers[ticket].state, row) for ticket, row in step.rows]:
            fill_next_token_bitmask_par(self._executor, states, masks)
        errors = {}
        for ticket, row in step.rows:
            matcher = matchers[ticket]
            if matcher.state.is_error():
                errors[ticket] = _reason(matcher.state)
                masks[row] = 0
            elif matcher.tokens_owed > 0:
                _forbid_unless_forced(masks[row], matcher.end_ids)
        return errors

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
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    except RecursionError:
        raise too_deep from None
    if schema is True:
        return "{}"
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    level: list[object] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [value for value in level if isinstance(value, (dict, list))]
        if not containers:
            return text
        level = [
            child
            for value in containers
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    raise too_deep


def _reason(state: LLMatcher) -> str:
    if state.get_error().startswith("NoExtensionBias"):
        return "no token can continue it"
    return " ".join(state.get_error().removesuffix("<non-verbose/>").split())[:_ERROR_LENGTH]


def _forbid_unless_forced(mask: Masks, tokens: frozenset[int]) -> None:
    """min_tokens gives way to a grammar that is complete."""
    narrowed = mask.view(np.uint32).copy()
    for token in tokens:
        narrowed[token // 32] &= ~np.uint32(1 << token % 32)
    if narrowed.any():
        mask[:] = narrowed.view(np.int32)
