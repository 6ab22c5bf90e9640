"""Starts the grammar processes, and carries messages to and from them.

Each serves a lane: a share of the requests. Threads alone would not do, since most masks take less
time than handing the GIL over.
"""

import select
import socket
import threading

from pelton_common.channel import Channel
from pelton_common.children import KeptProcess
from pelton_engine.grammar.bitmasks import Board
from pelton_engine.grammar.messages import FromLane, Ping, ToLane, VocabularySource

_MAX_LANES = 8
_LOADING_PINGS = 100  # more that may go unanswered at first, while the vocabulary loads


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
        self._unanswered = [-_LOADING_PINGS] * count

    @property
    def has_backlog(self) -> bool:
        return any(channel.unsent for channel in self._channels)

    def send(self, lane: int, message: ToLane) -> None:
        """Never waits, even for a lane that is frozen."""
        self._channels[lane].post(message)

    def ping(self) -> int:
        """Returns the most pings in a row that a lane has left unanswered."""
        for lane, channel in enumerate(self._channels):
            channel.post(Ping())
            self._unanswered[lane] += 1
        return max(self._unanswered) - 1

    def receive(self, timeout: float) -> list[FromLane]:
        """Raises ConnectionError if any lane has ended."""
        for channel in self._channels:
            if channel.unsent:
                channel.flush()
        answers = []
        for lane, channel in enumerate(self._channels if self._poll.poll(timeout * 1000) else ()):
            for message in channel.receive(0):
                self._unanswered[lane] = 0
                if not isinstance(message, Ping):
                    answers.append(message)
        return answers

    def stop(self) -> None:
        threading.Thread(target=self._first.end).start()  # a large process takes a while to go
        for channel in self._channels:
            channel.socket.close()
