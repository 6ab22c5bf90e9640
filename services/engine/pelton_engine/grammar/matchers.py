"""Compiles constraints and follows each request through its own."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from pelton_common import heap
from pelton_common.checkpoint import read_json
from pelton_common.json_text import parse_json
from pelton_common.tekken import convert_tekken, has_only_tekken
from pelton_engine.core.request import Constraint
from pelton_engine.grammar.messages import Begin, VocabularySource
from pelton_engine.grammar.sandbox import Outline, Sandbox

MAX_SCHEMA_DEPTH = 100
TOKEN_SECONDS = 0.025  # of CPU that a call's masks may take on average; most take under 0.0001
BURST_SECONDS = 2.0  # by which they may run ahead of that
_SLOW_MASK_SECONDS = 0.001
_ERROR_LENGTH = 300
_SPARES = 64
_SPARE_TOKENS = 4096  # a lexer only grows, and llguidance limits its size
_SPARE_STRAIN = 0.5  # in which a lexer takes about 25 MiB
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
class Grammar:
    """Copies of a state share its lexer, which gets quicker with use, and only grows.

    So it serves one call at a time, and is then kept for the next with the same constraint.
    """

    constraint: Constraint
    first_state: LLMatcher
    strain: float  # seconds of compiling and of slow masks, which is when memory is taken
    tokens: int = 0  # that it has served
    credit: float = BURST_SECONDS
    is_spoilt: bool = False

    def charge(self, seconds: float) -> str:
        """Counts the time of one mask. Returns the reason, if that has spent the budget."""
        self.credit = min(BURST_SECONDS, self.credit + TOKEN_SECONDS) - seconds
        if seconds > _SLOW_MASK_SECONDS:
            self.strain += seconds
        if self.credit < 0:
            return f"it takes over {TOKEN_SECONDS * 1000:g} ms of CPU a token, which is the limit"
        return ""


class Matcher:
    def __init__(self, grammar: Grammar, begin: Begin) -> None:
        self.state = grammar.first_state.deep_copy()
        self.position = begin.prompt_tokens  # of the next token
        self._grammar = grammar
        self._may_end_from = begin.prompt_tokens + begin.min_tokens
        self._end_ids = begin.end_ids

    def consume(self, tokens: list[int]) -> None:
        for token in tokens:
            self.state.consume_token(token)
        self.position += len(tokens)
        self._grammar.tokens += len(tokens)

    def next_mask(self) -> bytes:
        """A bit per token. Raises ValueError if none can follow."""
        mask = self.state.compute_bitmask()
        if self.state.is_error():
            self._grammar.is_spoilt = True
            raise ValueError(_reason(self.state))
        return self._hold_back_end(mask, self.position)

    def masks_after(self, drafted_tokens: Sequence[int], mask: bytes) -> Iterator[bytes]:
        """`mask` is the next one. Past a draft that cannot be kept, any mask will do."""
        state, is_possible = self.state.deep_copy(), True
        for position, drafted_token in enumerate(drafted_tokens, self.position + 1):
            if is_possible := is_possible and bool(
                mask[drafted_token // 8] >> drafted_token % 8 & 1
            ):
                state.consume_token(drafted_token)
                mask = self._hold_back_end(state.compute_bitmask(), position)
                if state.is_error():  # it is for `next_mask` to report, if it comes to that
                    return
            yield mask

    def _hold_back_end(self, mask: bytes, position: int) -> bytes:
        return _forbid_unless_forced(mask, self._end_ids) if position < self._may_end_from else mask


class Compiler:
    def __init__(self, source: VocabularySource) -> None:
        if not source.end_ids:
            raise ValueError("the checkpoint declares no end token")
        folder = source.folder
        is_tekken = has_only_tekken(folder)
        saved = convert_tekken(folder) if is_tekken else read_json(folder / "tokenizer.json")
        saved |= {"padding": None, "truncation": None}
        # A text-only Gemma 3 keeps an image token in its tokenizer, past its embedding's last row.
        listed = saved.get("added_tokens") or ()
        kept = [each for each in listed if each["id"] < source.size]
        saved["added_tokens"] = kept
        end_ids = sorted(source.end_ids)
        self._tokenizer = LLTokenizer(json.dumps(saved), source.size, end_ids, _SLICES)
        added = {each["id"]: each["content"].encode() for each in kept}
        self._sandbox = Sandbox(Outline(self._tokenizer.vocab_size, added, end_ids[0]))
        self._spares: deque[Grammar] = deque(maxlen=_SPARES)
        self._lending = threading.Lock()
        self._dropped_strain = 0.0

    def compile(self, constraint: Constraint, dropped: threading.Event) -> Grammar:
        """Raises ValueError with the reason. It may take seconds, mostly without the GIL."""
        if spare := self._take_spare(constraint):
            spare.credit = BURST_SECONDS
            return spare
        source = _source(constraint)
        self._sandbox.check(source, dropped)
        start, limits = time.thread_time(), LLParserLimits(verbose_errors=False)
        state = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        state.compute_bitmask()  # which fails if nothing at all matches
        if state.is_error():
            raise ValueError(_reason(state))
        return Grammar(constraint, state, time.thread_time() - start)

    def give_back(self, grammar: Grammar) -> None:
        if grammar.is_spoilt or grammar.tokens >= _SPARE_TOKENS or grammar.strain > _SPARE_STRAIN:
            self._dropped_strain += grammar.strain
        else:
            with self._lending:
                self._spares.appendleft(grammar)

    def drop_spares(self) -> bool:
        """Whether there were any."""
        with self._lending:
            spares, self._spares = self._spares, deque(maxlen=_SPARES)
        return bool(spares)

    def tidy(self) -> None:
        """Hands back the memory of what is no longer used."""
        self._sandbox.shrink()
        if self._dropped_strain > _SPARE_STRAIN:
            self._dropped_strain = 0.0
            heap.release()

    def _take_spare(self, constraint: Constraint) -> Grammar | None:
        with self._lending:
            spare = next((each for each in self._spares if each.constraint == constraint), None)
            if spare:
                self._spares.remove(spare)
            return spare


def _source(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        schema = _checked_schema(constraint.text)
        return LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": _WHITESPACE})
    if constraint.kind == "regex":  # its \d is 0 to 9, as in a schema
        return LLMatcher.grammar_from_regex(regex_to_lark(constraint.text, use_ascii="d"))
    return LLMatcher.grammar_from_lark(constraint.text)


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
