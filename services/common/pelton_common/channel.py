"""Messages between two of pelton's own processes: pickles behind a length, on a socket pair."""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 4 << 20  # asked of the kernel, which may grant less
_READ_BYTES = 1 << 18  # at a time, so that a reader starts on a burst before it has all of it


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def awaited_size(self) -> int:
        """Of the message that has begun to arrive, if one has."""
        return _LENGTH.unpack_from(self._buffer)[0] if len(self._buffer) >= _LENGTH.size else 0

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Returns the messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            with memoryview(buffer) as view:
                messages.append(pickle.loads(view[_LENGTH.size : end]))
            del buffer[:end]
        return messages


class Channel:
    """One end. It either `send`s or `post`s. Reading raises ConnectionError once the other ends."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self._chunk = memoryview(bytearray(_READ_BYTES))
        self._unpacker = Unpacker()
        self._sending = threading.Lock()
        self.unsent = bytearray()

    @property
    def is_amid_large_message(self) -> bool:
        return self._unpacker.awaited_size > _READ_BYTES

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object) -> None:
        """Waits for room. Any thread may call it."""
        with self._sending:
            self.socket.sendall(pack(message))

    def post(self, message: object) -> None:
        """Never waits. What finds no room is kept for a later `post` or `flush`."""
        self.unsent += pack(message)
        self.flush()

    def flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # the next read finds out
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_DONTWAIT)]

    def receive(self, timeout: float | None = None) -> list[Any]:
        """The messages that one read completes, which may be none."""
        if not self._poll.poll(None if timeout is None else timeout * 1000):
            return []
        size = self.socket.recv_into(self._chunk)
        if not size:
            raise ConnectionError("the other process has closed the channel")
        return self._unpacker.feed(self._chunk[:size])

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.receive()
