"""Calls written as JSON objects, for the forms that do so."""

import json
import re
from typing import Any

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.tools import new_call

JSON = json.JSONDecoder(strict=False)  # models put raw newlines in strings
_BETWEEN_OBJECTS = re.compile(r"[\s;,]*")


def parse_calls(text: str) -> list[ToolCall]:
    """The calls that `text` consists of. Raises ValueError if it holds anything else."""
    calls: list[ToolCall] = []
    text, at = text.strip(), 0
    while at < len(text):
        value, end = JSON.raw_decode(text, at)
        calls += map(_as_call, value if isinstance(value, list) else [value])
        gap = _BETWEEN_OBJECTS.match(text, end)
        at = gap.end() if gap else end
    return calls


def _as_call(value: Any) -> ToolCall:
    """Small models copy the shape in which they were shown the tool, with its `function`."""
    match value:
        case {"function": dict(inner)}:
            value = value | inner
        case {"function": str(name)}:
            value = {"name": name} | value
        case dict():
            pass
        case _:
            raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters")) or {}
    return new_call(
        value.get("name"), JSON.decode(arguments) if isinstance(arguments, str) else arguments
    )
