"""JSON text in parts, so that a long reply is never whole in memory and never holds the loop."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

# ASCII only: some clients also end a line at U+2028, which would let text forge an event.
JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=True)

_PART_CHARS = 16 << 10


def json_parts(value: Any) -> Iterator[str]:
    """An iterator in `value` is an array, whose items are made only as they are written."""
    if isinstance(value, Iterator):
        yield from _array_parts(value)
    elif (text := _whole(value)) is not None:
        yield text
    elif isinstance(value, list):
        yield from _array_parts(iter(value))
    else:
        for index, (name, member) in enumerate(value.items()):
            yield f"{',' if index else '{'}{JSON.encode(name)}:"
            yield from json_parts(member)
        yield "}"


def _array_parts(items: Iterator[Any]) -> Iterator[str]:
    yield "["
    comma, count = "", 1
    while batch := list(islice(items, count)):
        if (text := _whole(batch)) is not None:
            yield comma + text[1:-1]
            count = max(1, min(2 * count, count * _PART_CHARS // len(text)))
        else:
            for index, item in enumerate(batch):
                yield "," if index else comma
                yield from json_parts(item)
        comma = ","
    yield "]"


def _whole(value: Any) -> str | None:
    """None if `value` holds an iterator, which is then still unread."""
    try:
        return JSON.encode(value)
    except TypeError:
        return None
