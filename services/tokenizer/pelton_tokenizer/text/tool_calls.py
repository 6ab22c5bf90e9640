"""Take tool calls out of a model's text as it arrives. A call is passed on only when it is whole.

Text that looked like a call but does not parse as one is passed on as text.
"""

import json
import re
import secrets
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.text.markers import MarkerScanner

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
_BETWEEN_OBJECTS = re.compile(r"[\s;,]*")
_ESCAPE = re.compile(r"\\.")
_JSON = json.JSONDecoder(strict=False)  # models put raw newlines in strings


class CallForm(Enum):
    HERMES = auto()  # <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere
    LLAMA = auto()  # the whole reply is {"name": ..., "parameters": {...}}


class HermesParser:
    def __init__(self) -> None:
        self._opening, self._closing = MarkerScanner([OPEN_TAG]), MarkerScanner([CLOSE_TAG])
        self._body: str | None = None  # the text so far of an open call
        self._after_call = False

    def feed(self, text: str, final: bool) -> tuple[str, list[ToolCall]]:
        content, calls = "", []
        rest: str | None = text
        while rest is not None:
            if self._body is None:
                plain, rest = self._opening.split(rest, final)
                content += self._trim(plain)
                self._body = None if rest is None else ""
                continue
            inside, rest = self._closing.split(rest, final)
            self._body += inside
            if rest is not None and _ends_inside_string(self._body):
                self._body += CLOSE_TAG
            elif rest is not None or final:
                if found := _parse_calls(self._body):
                    calls += found
                else:
                    content += OPEN_TAG + self._body + ("" if rest is None else CLOSE_TAG)
                self._body, self._after_call = None, bool(found)
        return content, calls

    def _trim(self, text: str) -> str:
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return text


class LlamaParser:
    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._held = ""
        self._first_char = ""

    def feed(self, text: str, final: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        self._first_char = self._first_char or text.lstrip()[:1]
        if self._first_char in ("", "{"):
            if not final:
                return "", []
            # With no tag to go by, only a tool's name tells a call from an answer in JSON.
            calls = _parse_calls(self._held)
            if calls and all(call.name in self._tool_names for call in calls):
                return "", calls
        text, self._held = self._held, ""
        return text, []


def _parse_calls(text: str) -> list[ToolCall]:
    """The calls that `text` consists of; none if it holds anything else."""
    text, at, calls = text.strip(), 0, []
    try:
        while at < len(text):
            value, end = _JSON.raw_decode(text, at)
            calls.append(_as_call(value))
            gap = _BETWEEN_OBJECTS.match(text, end)
            at = gap.end() if gap else end
    except (ValueError, RecursionError):
        return []
    return calls


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("not arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(
        id=f"call_{secrets.token_hex(12)}",
        name=value["name"],
        arguments=text.encode(errors="backslashreplace").decode(),  # half a character stays escaped
    )


def _ends_inside_string(text: str) -> bool:
    return _ESCAPE.sub("", text).count('"') % 2 == 1
