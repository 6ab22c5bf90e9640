"""Starts and ends the loop process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from pelton_engine.options import EngineOptions
from pelton_engine.pipe import encode

_PIPE_BYTES = 4 << 20


class EngineFailure(Exception):
    """The loop died or hung. The message is one line."""


class LoopProcess:
    module = "pelton_engine.loop_process"

    def __init__(self, options: EngineOptions) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            for end in (self.socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PIPE_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self.module, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # it closes when this process dies, however it dies
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the front alone
            )
        self.socket.sendall(encode(options))

    def __enter__(self) -> "LoopProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self.socket.close()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def cause_of_death(self) -> str:
        """Call this once the pipe has closed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        status = self._process.returncode
        if status is None or status >= 0:
            return "the engine's loop crashed; its error is above"
        hint = " (is the machine out of memory?)" if -status == signal.SIGKILL else ""
        return f"the engine's loop was ended by {signal.Signals(-status).name}{hint}"

    def _kill(self) -> None:
        """The loop has nothing to save, and tearing torch down in order takes a second."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
