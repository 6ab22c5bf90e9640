"""Starts the grammar processes, and carries messages to and from them.

Each serves a lane: a share of the requests. Threads alone would not do, since most masks take less
time than handing the GIL over.
"""

import select
import socket

from pelton_common.channel import Channel
from pelton_common.keeper import KeptProcess
from pelton_engine.grammar.board import Board
from pelton_engine.grammar.messages import (
    Advance,
    Compile,
    Compiled,
    Place,
    Rejected,
    Release,
    VocabularySource,
)

_MAX_LANES = 8


def lane_count(cores: int) -> int:
    """A busy lane takes a whole core, and the loop and the services need theirs."""
    return min(_MAX_LANES, max(1, cores // 2 - 1))


class Lanes:
    def __init__(self, count: int, vocabulary: VocabularySource, board: Board) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        self._channels = list(map(Channel, ours))
        self._poll = select.poll()
        for channel in self._channels:
            self._poll.register(channel, select.POLLIN)
        descriptors = [board.descriptor, *(end.fileno() for end in theirs)]
        self._first = KeptProcess("a grammar process", "pelton_engine.grammar.process", descriptors)
        self._first.channel.post((vocabulary, len(board.masks), *descriptors))
        for end in theirs:
            end.close()

    def send(self, lane: int, message: Compile | Place | Advance | Release) -> None:
        self._channels[lane].post(message)

    def receive(self, timeout: float) -> list[Compiled | Rejected]:
        """Raises ConnectionError if any lane has ended."""
        for channel in self._channels:
            channel.flush()
        if not self._poll.poll(timeout * 1000):
            return []
        return [message for channel in self._channels for message in channel.receive(0)]

    def stop(self) -> None:
        self._first.end()
