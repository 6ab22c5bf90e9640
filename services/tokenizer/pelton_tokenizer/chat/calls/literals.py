"""Values in JSON, in Python's spelling or in Gemma's, which models mix."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_JSON = json.JSONDecoder(strict=False)  # models put raw newlines in strings
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_BLANKS = re.compile(r"\s*")
_BARE = re.compile(
    r"(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?|true|false|null|none)(?=\s*(?:[,\]})]|\Z))",
    re.IGNORECASE,
)
_QUOTED = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
_KEY = re.compile(r"""[^\s:=,{}\[\]()"'\ud800-\udfff][^:=,{}\[\]"\n\ud800-\udfff]*""")
_ESCAPE = re.compile(r"""\\(?:(?P<known>["\\/bfnrt'xuU0-7av\n])|.)""", re.DOTALL)
_NOT_JSON = re.compile(r"""\\x(?P<hex>[0-9a-fA-F]{2})|\\.|\"""", re.DOTALL)


class Bare(NamedTuple):
    """A number or a word. If the schema wants a string, 1.10 must not become 1.1."""

    spelling: str

    @property
    def value(self) -> Any:
        word = self.spelling.lower()
        return _WORDS[word] if word in _WORDS else json.loads(word)


class Literals:
    """Reads from `at` on. `spelled` turns the text of a string into what the model wrote."""

    def __init__(self, text: str, at: int = 0, spelled: Callable[[str], str] = str) -> None:
        self.text, self.at, self._spelled = text, at, spelled

    def value(self) -> Any:
        if self.take("{"):
            return self.members("}")
        for opening, closing in ("[]", "()"):
            if self.take(opening):
                return self._items(closing)
        if bare := self.match(_BARE):
            return Bare(bare[0])
        if (text := self.string()) is None:
            raise ValueError("not a value")
        return text

    def arguments(self) -> Any:
        """An object, also as `(key=value)` or `({...})`."""
        if not self.take("("):
            return self.value()
        if not self.take("{"):
            return self.members(")")
        members = self.members("}")
        self._need(")")
        return members

    def members(self, closing: str, may_stay_open: bool = False) -> dict[str, Any]:
        """After the opening bracket. If it `may_stay_open`, the closing one is left unread."""
        members: dict[str, Any] = {}
        while not self._is_next(closing):
            if (key := self.string()) is None:
                if not (bare := self.match(_KEY)):
                    raise ValueError("not a key")
                key = bare[0].rstrip()
            self._need(":" if self._is_next(":") else "=")
            if members.setdefault(key, value := self.value()) != value:
                raise ValueError("a key has two values")
            if not self.take(","):
                break
        if not may_stay_open:
            self._need(closing)
        return members

    def string(self) -> str | None:
        quoted = self.match(_QUOTED)
        return _unescaped(self._spelled(quoted[0])) if quoted else None

    def take(self, text: str) -> bool:
        if found := self._is_next(text):
            self.at = self._after_blanks() + len(text)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self._after_blanks()):
            self.at = found.end()
        return found

    def _items(self, closing: str) -> list[Any]:
        items = []
        while not self._is_next(closing):
            items.append(self.value())
            if not self.take(","):
                break
        self._need(closing)
        return items

    def _need(self, text: str) -> None:
        if not self.take(text):
            raise ValueError(f"{text} is missing")

    def _is_next(self, text: str) -> bool:
        return self.text.startswith(text, self._after_blanks())

    def _after_blanks(self) -> int:
        blanks = _BLANKS.match(self.text, self.at)
        return blanks.end() if blanks else self.at


def whole_value(text: str) -> Any:
    literals = Literals(text)
    value = literals.value()
    if text[literals.at :].strip():
        raise ValueError("more than a value")
    return value


def _unescaped(quoted: str) -> str:
    text = quoted[1:-1]
    if not any(escape["known"] for escape in _ESCAPE.finditer(text)):
        return text  # as in "\d+". Beside a known escape, as in "C:\new\dir", it is in doubt
    if quoted[0] == "'":
        text = _NOT_JSON.sub(_as_json, text)
    return str(_JSON.decode(f'"{text}"'))


def _as_json(found: re.Match[str]) -> str:
    if found["hex"]:
        return rf"\u00{found['hex']}"
    return {r"\'": "'", '"': r"\""}.get(found[0], found[0])
