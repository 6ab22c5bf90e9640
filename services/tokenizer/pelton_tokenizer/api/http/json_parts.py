"""JSON text in parts, so that a long reply is never whole in memory and never holds the loop."""

import json
import secrets
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

_SHORT = 8  # items of an array that is written in one go
_PART_CHARS = 16 << 10
_GAP = secrets.token_hex(16)  # stands where a long array belongs, and is never sent


class _Encoder(json.JSONEncoder):
    """Writes a short iterator as an array, and leaves a gap for a long one."""

    def __init__(self) -> None:
        # ASCII only: some clients also end a line at U+2028, which would let text forge an event.
        super().__init__(separators=(",", ":"), allow_nan=False, check_circular=False)
        self.long_arrays: list[Iterator[Any]] = []

    def default(self, items: Iterator[Any]) -> list[Any] | str:
        head = list(islice(items, _SHORT + 1))
        if len(head) <= _SHORT:
            return head
        self.long_arrays.append(chain(head, items))
        return _GAP


_encoder = _Encoder()  # one serves the event loop's thread; making it costs as much as a chunk


def json_parts(value: Any) -> Iterator[str]:
    """An iterator in `value` is an array, whose items are made only as they are written."""
    try:
        text = _encoder.encode(value)
    finally:
        long_arrays, _encoder.long_arrays = _encoder.long_arrays, []
    return _with_gaps_filled(text, long_arrays) if long_arrays else iter((text,))


def _with_gaps_filled(text: str, arrays: list[Iterator[Any]]) -> Iterator[str]:
    *befores, rest = text.split(f'"{_GAP}"')
    for before, items in zip(befores, arrays, strict=True):
        yield before
        yield from _array_parts(items)
    yield rest


def _array_parts(items: Iterator[Any]) -> Iterator[str]:
    """In batches that grow to about one part, as a call of the encoder costs more than an item."""
    opening, count = "[", _SHORT
    while batch := list(islice(items, count)):
        parts = json_parts(batch)
        part, size = opening + next(parts)[1:], 0
        for following in parts:
            yield part
            part, size = following, size + len(part)
        yield part[:-1]
        opening, count = ",", max(1, min(2 * count, count * _PART_CHARS // (size + len(part))))
    yield "]"
