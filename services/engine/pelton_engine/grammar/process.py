"""A grammar process, which serves one lane. It ends when its channel closes.

In the loop's process, loading the vocabulary would hold the GIL for seconds, and a grammar that
crashed llguidance would take every request with it.
"""

import gc
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pelton_common.channel import Channel
from pelton_common.keeper import attach
from pelton_engine.grammar.board import Board, Stamp
from pelton_engine.grammar.matchers import Matcher, Matchers
from pelton_engine.grammar.messages import (
    Advance,
    Compile,
    Compiled,
    Place,
    Rejected,
    Release,
    VocabularySource,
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


class Lane:
    def __init__(self, channel: Channel, board: Board, matchers: Matchers) -> None:
        self._channel = channel
        self._board = board
        self._matchers = matchers
        self._requests: dict[int, _Request] = {}  # by ticket

    def serve(self) -> None:
        compilers = ThreadPoolExecutor(_COMPILERS)
        for message in self._messages():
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

    def _messages(self) -> Iterator[Compile | Place | Advance | Release]:
        spin_seconds = 0.0
        while True:
            start = time.monotonic()
            while not (messages := self._channel.receive(0)):
                if time.monotonic() - start >= spin_seconds:
                    messages = self._channel.receive()
                    break
                os.sched_yield()
            spin_seconds = _SPIN_SECONDS if time.monotonic() - start < _SPIN_SECONDS else 0.0
            yield from messages

    def _compile(self, request: _Request, message: Compile) -> None:
        try:
            request.matcher = self._matchers.start(message)
            self._channel.send(Compiled(request.ticket))
        except Exception as error:  # whatever it is, this request is waiting to hear of it
            self._channel.send(Rejected(request.ticket, str(error) or repr(error)))

    def _post_mask(self, request: _Request, token: int | None) -> None:
        matcher, place, start = request.matcher, request.place, time.monotonic()
        assert matcher and place
        if token is not None:
            matcher.consume(token)
        try:
            mask = matcher.next_mask()
        except ValueError as error:
            self._channel.send(Rejected(request.ticket, str(error)))
        else:
            self._board.post(place.row, Stamp(place.placing, matcher.position), mask)
        request.mask_seconds = time.monotonic() - start


def serve(channels: list[Channel], board: Board, source: VocabularySource) -> None:
    try:
        matchers = Matchers(source)
    except Exception as error:  # llguidance documents no type for a vocabulary it cannot use
        _refuse_all(_fork_lanes(channels), str(error))
        return
    gc.freeze()  # a collection would copy the pages that the lanes share
    lane = Lane(_fork_lanes(channels), board, matchers)
    ThreadPoolExecutor(1).submit(lane.serve).result()  # for the sake of its stack


def _fork_lanes(channels: list[Channel]) -> Channel:
    """Returns in a process for each channel, and they all share the vocabulary's memory."""
    warnings.filterwarnings("ignore", ".*multi-threaded")  # the keeper's thread holds no lock
    own = next((each for each in channels[1:] if not os.fork()), channels[0])
    for channel in channels:
        if channel is not own:
            channel.socket.close()
    return own


def _refuse_all(channel: Channel, error: str) -> None:
    for message in channel:
        if isinstance(message, Compile):
            channel.send(Rejected(message.ticket, error))


def main() -> None:
    parent = attach()
    threading.stack_size(_STACK_BYTES)
    try:
        source, rows, board_descriptor, *descriptors = next(iter(parent))
        channels = [Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors]
        serve(channels, Board(rows, source.size, board_descriptor), source)
    except ConnectionError:
        os._exit(0)  # without waiting for the compilers


if __name__ == "__main__":
    main()
