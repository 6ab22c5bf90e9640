"""Compiles constraints and follows each request through its own."""

import json
import os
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


@dataclass(slots=True)
class Matcher:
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
        self._executor = LLExecutor(min(8, os.cpu_count() or 1))

    def start(self, request: Compile) -> Matcher:
        """Raises ValueError with the reason. It may take a second, mostly without the GIL."""
        # Never a copy of another: copies share one lexer and its lock, so their masks take turns.
        limits = LLParserLimits(verbose_errors=False)
        state = LLMatcher(self._tokenizer, _grammar(request.constraint), log_level=0, limits=limits)
        state.compute_bitmask()  # which fails if nothing at all matches
        if state.is_error():
            raise ValueError(_reason(state))
        if request.output_ids and not state.consume_tokens(list(request.output_ids)):
            raise ValueError("output_ids do not match it")
        return Matcher(state, request.min_tokens - len(request.output_ids), request.end_ids)

    def advance(self, matchers: dict[int, Matcher], step: Advance, masks: Masks) -> dict[int, str]:
        """Returns the errors of the matchers that can go no further."""
        for ticket, token in step.sampled:
            matchers[ticket].state.consume_token(token)
            matchers[ticket].tokens_owed -= 1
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
