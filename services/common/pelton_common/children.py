"""Starts, watches and ends a child process, which also ends with its parent, however that ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pelton_common.channel import Channel

BEAT_SECONDS = 0.25
LEAVING_SIGNAL = signal.SIGUSR1  # the child's SIGTERM will come once its callers have finished


class ChildProcess:
    """Runs a module that starts by calling `attach`. Dropping this object ends the process."""

    def __init__(self, name: str, module: str, descriptors: Sequence[int] = ()) -> None:
        """The child gets `descriptors` under the same numbers."""
        self.name = name
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # it closes when this process dies
                pass_fds=[theirs.fileno(), *descriptors],
                process_group=0,  # with all that it starts; Ctrl-C reaches none of them
            )
        self._end = weakref.finalize(self, _end, self._process, os.getpid())
        weakref.finalize(self, ours.close)
        self._silent_beats = 0

    @property
    def status(self) -> int | None:
        """None while it runs; less than 0 if a signal ended it."""
        return self._process.poll()

    def send(self, message: object) -> None:
        """Waits for room. If the child has died, it is the next read that says so."""
        with suppress(ConnectionError):
            self.channel.send(message)

    def receive(self) -> list[Any]:
        """What the child has sent, less its beats. Raises ConnectionError once it has ended."""
        messages = self.channel.receive(0)
        if messages:
            self.note_life()
        return [message for message in messages if message is not None]

    def note_life(self) -> None:
        self._silent_beats = 0

    def count_beat(self) -> float:
        """Call this every BEAT_SECONDS. It returns for how long the child has been silent.

        Beats are counted, not timed, so that a suspended machine is not taken for a freeze.
        """
        self._silent_beats += 1
        return (self._silent_beats - 1) * BEAT_SECONDS

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def end(self) -> str:
        """Kills the process and all that it started, if they still run. Returns how it ended."""
        self._end()
        status = self._process.wait()
        if status >= 0:
            return f"{self.name} {'crashed; its error is above' if status else 'ended'}"
        cause = next((each.name for each in signal.Signals if each == -status), "a signal")
        hint = " (is the machine out of memory?)" if -status == signal.SIGKILL else ""
        return f"{self.name} was ended by {cause}{hint}"


def attach() -> Channel:
    """In the child: ties this process's life to its parent's, and returns the channel to it."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    # A duplicate, so that the parent sees the channel close only when this process is really gone.
    return Channel(socket.socket(fileno=os.dup(descriptor)))


def start_beating(parent: Channel) -> Callable[[], None]:
    """In the child: shows that it is not frozen, by sending None. Returns a function to stop."""
    stopped = threading.Event()

    def beat() -> None:
        with suppress(ConnectionError):
            while not stopped.is_set():
                parent.send(None)
                stopped.wait(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    return stopped.set


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes to it
    os.killpg(0, signal.SIGKILL)


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() != parent:  # a fork of the parent is exiting
        return
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert process.stdin is not None
    process.stdin.close()
