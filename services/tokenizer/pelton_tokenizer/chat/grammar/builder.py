"""A Lark grammar, put together rule by rule. Methods return expressions for further rules."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from llguidance import regex_to_lark

from pelton_common.errors import RequestError
from pelton_tokenizer.limits import MAX_PARAMS_BYTES, check_limit
from pelton_tokenizer.text.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"
_OWN_RULES = "the reply's grammar"
_REFUSAL = re.compile(r"lark_grammar cannot be used: (?:at (\d+)\(\d+\): )?(.*?)(?: \d+ \| .*)?")


class Grammar:
    def __init__(self, vocabulary: Vocabulary, markers: Sequence[str]) -> None:
        self._subject = _OWN_RULES
        ids = {marker: vocabulary.token_id(marker) for marker in markers}
        self._ids = {marker: id for marker, id in ids.items() if id is not None}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")
        self.all_tokens = len(self._ids) == len(ids)
        self._control_ids = vocabulary.control_tokens.keys()
        self._rules: dict[tuple[str, str], str] = {}  # names, by options and body
        self._lines: list[str] = []
        self._subjects: list[str] = []  # of each line
        self._size = 0

    @property
    def lark(self) -> str:
        return "\n".join(self._lines)

    def start_with(self, body: str) -> Self:
        self._lines.append(f"start: {body}")
        return self

    @contextmanager
    def about(self, subject: str) -> Iterator[None]:
        """A fault in the rules made meanwhile is this subject's."""
        self._subject = subject
        try:
            yield
        except (ValueError, TypeError) as error:
            raise RequestError(f"{subject} cannot be used: {error}") from None
        self._subject = _OWN_RULES

    def explain(self, error: RequestError) -> RequestError:
        """The engine's refusal of this grammar, in terms of what the request gave."""
        if not (refusal := _REFUSAL.fullmatch(error.message)):
            return error
        line = int(refusal[1] or 0)
        subjects = {*(self._subjects[line - 1 : line] or self._subjects)} - {_OWN_RULES}
        subject = subjects.pop() if len(subjects) == 1 else _OWN_RULES
        return RequestError(f"{subject} cannot be used: {refusal[2]}", error.code)

    def rule(self, body: str, options: str = "") -> str:
        self._size += len(body)  # also of a repeat, so that the limit bounds the work
        check_limit(f"the grammar's size, with {self._subject},", self._size, MAX_PARAMS_BYTES)
        if (options, body) not in self._rules:
            name = self._rules[options, body] = f"rule{len(self._rules)}"
            lines = f"{name}{options}: {body}".split("\n")
            self._lines += lines
            self._subjects += [self._subject] * len(lines)
        return self._rules[options, body]

    def recursive(self, name: str, body: Callable[[str], str]) -> str:
        """A rule whose body is made from its own name."""
        if ("", name) not in self._rules:
            self._rules["", name] = name
            line = f"{name}: {body(name)}"
            self._lines.append(line)
            self._subjects.append(_OWN_RULES)
        return name

    def choice(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def has_token(self, marker: str) -> bool:
        """Whether this starts with a token of its own."""
        return self._splitter.match(marker) is not None

    def literal(self, text: str) -> str:
        """A marker that has a token of its own must be asked for by ID."""
        parts = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else string(p) for p in parts)

    def any_marker(self) -> str:
        """Empty if no marker has a token."""
        return self.choice(map(self.literal, self._ids)) if self._ids else ""

    def json(self, schema: Mapping[str, Any], layout: Mapping[str, Any]) -> str:
        given = schema.get("x-guidance")
        options = {**layout, **(given if isinstance(given, dict) else {})}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def nested(self, lark: str) -> str:
        return self.rule(f"%lark {{\n{lark}\n}}")

    def tokens_until(self, marker: str, most: int | None = None) -> str:
        """Any tokens, other markers among them, and then this marker."""
        if not (first := self._splitter.match(marker)):
            return self.rule(f"{ANY_TEXT} {string(marker)}", "[lazy]")
        barred = {*self._control_ids} - {*self._ids.values()} | {self._ids[first[0]]}
        times = "*" if most is None else f"{{0,{most}}}"
        return f"{_any_token_but(barred)}{times} {self.literal(marker)}"

    def text(self) -> str:
        """Any text without a marker. llguidance cannot follow tokens and characters at once."""
        if not self.all_tokens:
            return ANY_TEXT
        return self.rule(_any_token_but({*self._control_ids, *self._ids.values()}) + "*")

    def tokens_but(self, *markers: str) -> str:
        """Any tokens but those that these markers start with. All markers must have tokens."""
        barred = {self._ids[self._splitter.split(marker)[1]] for marker in markers}
        return self.rule(_any_token_but(barred) + "*")

    def text_until(self, marker: str) -> str:
        if self.has_token(marker):
            return f"{self.text()} {self.literal(marker)}"
        return self.tokens_until(marker)


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'


def _any_token_but(ids: set[int]) -> str:
    firsts = sorted(id for id in ids if id - 1 not in ids)
    lasts = sorted(id for id in ids if id + 1 not in ids)
    return f"<[^{','.join(map('{}-{}'.format, firsts, lasts))}]>" if ids else "<[*]>"
