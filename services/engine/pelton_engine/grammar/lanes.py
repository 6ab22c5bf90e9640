"""Starts the grammar processes, and carries messages to and from them.

Each serves a lane: a share of the requests. Threads alone would not do, since most masks take less
time than handing the GIL over.
"""

import os
import select
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from pelton_engine.grammar.board import Board
from pelton_engine.grammar.messages import (
    Advance,
    Compile,
    Compiled,
    Place,
    Ready,
    Refused,
    Release,
)

_MAX_LANES = 8


def lane_count(cores: int) -> int:
    """A busy lane takes a whole core, and the loop and the services need theirs."""
    return min(_MAX_LANES, max(1, cores // 2 - 1))


class Lanes:
    def __init__(self, count: int, folder: Path, vocab_size: int, board: Board) -> None:
        self._connections, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
        self._lane_of = {each.fileno(): lane for lane, each in enumerate(self._connections)}
        self._poll = select.poll()
        for connection in self._connections:
            self._poll.register(connection, select.POLLIN)
        # Until a lane is ready, sending to it could block.
        self._backlogs: dict[int, list[object]] = {lane: [] for lane in range(count)}
        descriptors = [board.descriptor, *(connection.fileno() for connection in theirs)]
        arguments = map(str, [folder, vocab_size, len(board.masks), *descriptors])
        first = subprocess.Popen(
            [sys.executable, "-P", "-m", "pelton_engine.grammar.process", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            process_group=0,  # with the others, which it forks
        )
        self.stop = weakref.finalize(self, _stop, first)
        for connection in theirs:
            connection.close()

    def send(self, lane: int, message: Compile | Place | Advance | Release) -> None:
        if lane in self._backlogs:
            self._backlogs[lane].append(message)
        else:
            self._write(lane, message)

    def receive(self, timeout: float) -> Compiled | Refused | None:
        """Raises EOFError or ConnectionError if any lane has ended."""
        while readable := self._poll.poll(timeout * 1000):
            lane = self._lane_of[readable[0][0]]
            message: Ready | Compiled | Refused = self._connections[lane].recv()
            if not isinstance(message, Ready):
                return message
            for waiting in self._backlogs.pop(lane):
                self._write(lane, waiting)
        return None

    def _write(self, lane: int, message: object) -> None:
        with suppress(ConnectionError):  # the next read finds out
            self._connections[lane].send(message)


def _stop(first: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(first.pid, signal.SIGKILL)
    first.wait()
