"""Measure a protobuf message without building it."""

from typing import NamedTuple

from google.protobuf.message import Message

from pelton.v1.text_pb2 import Image

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_FILE_FIELDS = frozenset(Image.DESCRIPTOR.oneofs_by_name["source"].fields)


class Counts(NamedTuple):
    fields: int
    image_bytes: int


def count_fields(raw: bytes, message_type: type[Message], stop_above: int) -> Counts:
    """Nested messages' fields count too. What is malformed is left for the parser to refuse."""
    count, image_bytes, pending = 0, 0, [(message_type.DESCRIPTOR, 0, len(raw))]
    while pending:
        message, at, end = pending.pop()
        while at < end and count <= stop_above:
            count += 1
            tag, at = _varint(raw, at)
            if tag & 7 == _LENGTH_PREFIXED:
                length, at = _varint(raw, at)
                field = message.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None
                if field is not None and field.message_type is not None:
                    pending.append((field.message_type, at, min(at + length, end)))
                elif field in _FILE_FIELDS:
                    image_bytes += min(length, end - at)
                at += length
            elif tag & 7 == _VARINT:
                _, at = _varint(raw, at)
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)
    return Counts(count, image_bytes)


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(raw[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return value, len(raw)
