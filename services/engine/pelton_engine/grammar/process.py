"""A grammar process, which serves one lane. It ends when its connection closes.

In the loop's process, loading the vocabulary would hold the GIL for seconds, and a grammar that
crashed llguidance would take every request with it.
"""

import gc
import os
import select
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from pelton_engine.grammar.board import Board, Stamp
from pelton_engine.grammar.matchers import Matcher, Matchers
from pelton_engine.grammar.messages import (
    Advance,
    Compile,
    Compiled,
    Place,
    Ready,
    Refused,
    Release,
)

# Far more than a trial has, since llguidance recurses. Only what it touches is ever resident.
_STACK_BYTES = 256 << 20
_COMPILERS = 4
_SPIN_SECONDS = 0.003  # between messages this close, sleeping would make masks late


@dataclass(slots=True)
class _Request:
    ticket: int
    matcher: Matcher | None = None  # once it is compiled
    place: Place | None = None
    mask_seconds: float = 0.0  # of its latest


class Server:
    def __init__(self, connection: Connection, board: Board, matchers: Matchers) -> None:
        self._connection = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._last_wait = _SPIN_SECONDS
        self._board = board
        self._matchers = matchers
        self._requests: dict[int, _Request] = {}  # by ticket
        self._sending = threading.Lock()

    def serve(self) -> None:
        compilers = ThreadPoolExecutor(_COMPILERS)
        self._send(Ready())
        while True:
            message = self._receive()
            if isinstance(message, Advance):
                sampled = [(self._requests[ticket], token) for ticket, token in message.sampled]
                # A slow mask tends to follow a slowish one. Done last, it makes no other late.
                for request, token in sorted(sampled, key=lambda pair: pair[0].mask_seconds):
                    self._post_mask(request, token)
            elif isinstance(message, Place):
                request = self._requests[message.ticket]
                request.place = message
                self._post_mask(request, None)
            elif isinstance(message, Compile):
                request = self._requests[message.ticket] = _Request(message.ticket)
                compilers.submit(self._compile, request, message)
            elif matcher := self._requests.pop(message.ticket).matcher:
                self._matchers.finish(matcher)

    def _receive(self) -> Compile | Place | Advance | Release:
        start = time.monotonic()
        if self._last_wait < _SPIN_SECONDS:
            while not self._poll.poll(0) and time.monotonic() - start < _SPIN_SECONDS:
                os.sched_yield()
        message: Compile | Place | Advance | Release = self._connection.recv()
        self._last_wait = time.monotonic() - start
        return message

    def _compile(self, request: _Request, message: Compile) -> None:
        try:
            request.matcher = self._matchers.start(message)
            self._send(Compiled(request.ticket))
        except Exception as error:  # whatever it is, this request is waiting to hear of it
            self._send(Refused(request.ticket, str(error) or repr(error)))

    def _post_mask(self, request: _Request, token: int | None) -> None:
        matcher, place, start = request.matcher, request.place, time.monotonic()
        assert matcher and place
        if token is not None:
            matcher.consume(token)
        try:
            mask = matcher.next_mask()
        except ValueError as error:
            self._send(Refused(request.ticket, str(error)))
        else:
            self._board.post(place.row, Stamp(place.placing, matcher.position), mask)
        request.mask_seconds = time.monotonic() - start

    def _send(self, message: Ready | Compiled | Refused) -> None:
        with self._sending:
            self._connection.send(message)


def serve(connections: list[Connection], board: Board, folder: Path, vocab_size: int) -> None:
    try:
        matchers = Matchers(folder, vocab_size)
    except Exception as error:  # llguidance documents no type for a vocabulary it cannot use
        _refuse_all(_fork_lanes(connections), str(error))
    gc.freeze()  # a collection would copy the pages that the lanes share
    server = Server(_fork_lanes(connections), board, matchers)
    ThreadPoolExecutor(1).submit(server.serve).result()  # for the sake of its stack


def _fork_lanes(connections: list[Connection]) -> Connection:
    """Returns in a process for each connection, and they all share the vocabulary's memory."""
    own = next((each for each in connections[1:] if not os.fork()), connections[0])
    for connection in connections:
        if connection is not own:
            connection.close()
    return own


def _refuse_all(connection: Connection, error: str) -> NoReturn:
    connection.send(Ready())
    replies = ThreadPoolExecutor(1)  # the loop may send many requests before it reads one reply
    while True:
        if isinstance(message := connection.recv(), Compile):
            replies.submit(connection.send, Refused(message.ticket, error))


def main() -> None:
    threading.stack_size(_STACK_BYTES)
    vocab_size, rows, board_descriptor, *descriptors = map(int, sys.argv[2:])
    board = Board(rows, vocab_size, board_descriptor)
    try:
        serve(list(map(Connection, descriptors)), board, Path(sys.argv[1]), vocab_size)
    except (EOFError, ConnectionError):
        os._exit(0)  # without waiting for the compilers


if __name__ == "__main__":
    main()
