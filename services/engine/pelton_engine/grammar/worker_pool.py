"""Starts the grammar processes, and carries messages to and from them.

Each has a share of the requests. Threads alone would not do, since most masks take less
time than handing the GIL over.
"""

import select
import socket
import threading

from pelton_common.channel import Channel
from pelton_common.children import ChildProcess
from pelton_engine.grammar.bitmasks import Bitmasks
from pelton_engine.grammar.messages import FromWorker, Ping, ToWorker, VocabularySource

_MAX_WORKERS = 8
_LOADING_PINGS = 100  # more that may go unanswered at first, while the vocabulary loads


def worker_count(cores: int) -> int:
    """A busy worker takes a whole core, and the loop and the services need theirs."""
    return min(_MAX_WORKERS, max(1, cores // 2 - 1))


class WorkerPool:
    def __init__(self, count: int, vocabulary: VocabularySource, bitmasks: Bitmasks) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
        self._channels = list(map(Channel, ours))
        self._poll = select.poll()
        for channel in self._channels:
            self._poll.register(channel, select.POLLIN)
        descriptors = [bitmasks.descriptor, *(end.fileno() for end in theirs)]
        self._first = ChildProcess(
            "a grammar process", "pelton_engine.grammar.process", descriptors
        )
        self._first.channel.post((vocabulary, len(bitmasks.masks), *descriptors))
        for end in theirs:
            end.close()
        self._unanswered = [-_LOADING_PINGS] * count

    @property
    def has_backlog(self) -> bool:
        return any(channel.unsent for channel in self._channels)

    def send(self, worker: int, message: ToWorker) -> None:
        """Never waits, even for a worker that is frozen."""
        self._channels[worker].post(message)

    def ping(self) -> int:
        """Returns the most pings in a row that a worker has left unanswered."""
        for worker, channel in enumerate(self._channels):
            channel.post(Ping())
            self._unanswered[worker] += 1
        return max(self._unanswered) - 1

    def receive(self, timeout: float) -> list[FromWorker]:
        """Raises ConnectionError if any worker has ended."""
        for channel in self._channels:
            if channel.unsent:
                channel.flush()
        answers = []
        for worker, channel in enumerate(self._channels if self._poll.poll(timeout * 1000) else ()):
            for message in channel.receive(0):
                self._unanswered[worker] = 0
                if not isinstance(message, Ping):
                    answers.append(message)
        return answers

    def stop(self) -> None:
        threading.Thread(target=self._first.end).start()  # a large process takes a while to go
        for channel in self._channels:
            channel.socket.close()
