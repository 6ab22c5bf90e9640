"""Messages between the front and its loop process: pickles behind a length, on a socket pair.

The front sends EngineOptions, then lists of commands. The loop answers with a Description or a
StartupError, then a Report for every step, and one every HEARTBEAT_SECONDS while it is idle.
If it loses a tensor-parallel rank, it sends an EngineFailure.
"""

import pickle
import struct
from typing import Any, NamedTuple

from pelton_engine.core.output import Load, StepOutputs
from pelton_engine.core.request import Request

HEARTBEAT_SECONDS = 0.25
_LENGTH = struct.Struct("<Q")

Command = Request | int  # start this request, or cancel the one with this ID


class Report(NamedTuple):
    outputs: StepOutputs
    load: Load


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Returns the messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
