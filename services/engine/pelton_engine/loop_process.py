"""The loop's own process, where no gRPC work competes with it for the GIL."""

import gc
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pelton_common.errors import StartupError
from pelton_engine.core.request import Request
from pelton_engine.front.child import EngineFailure
from pelton_engine.loading import Loaded, OnFailure, load
from pelton_engine.loop import Loop
from pelton_engine.options import EngineOptions
from pelton_engine.pipe import HEARTBEAT_SECONDS, Decoder, Report, encode

# Between two steps. A larger burst is taken in over several, so that the device starts on it.
_READ_BYTES = 1 << 18


class Front:
    """This end of the pipe."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._chunk = memoryview(bytearray(_READ_BYTES))
        self._decoder = Decoder()
        self._sending = threading.Lock()  # another thread reports a lost rank

    def receive(self, timeout: float) -> list[Any]:
        if not self._poll.poll(timeout * 1000):
            return []
        size = self._socket.recv_into(self._chunk)
        if not size:
            raise ConnectionError("the front has closed the pipe")
        return self._decoder.feed(self._chunk[:size])

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(encode(message))


def main(load_engine: Callable[[EngineOptions, OnFailure], Loaded] = load) -> None:
    threading.Thread(target=_die_with_front, daemon=True).start()
    front = Front(int(sys.argv[1]))
    with suppress(ConnectionError, EngineFailure, StartupError):  # the front knows of these
        while not (options := front.receive(HEARTBEAT_SECONDS)):
            pass
        gc.disable()  # importing torch goes faster without it
        try:
            loaded = load_engine(options[0], front.send)
        except StartupError as error:
            front.send(error)
            return
        # A full collection would walk all of torch's objects and hold up a step by 100 ms.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        front.send(loaded.description)
        run(loaded.loop, front)


def run(loop: Loop, front: Front) -> None:
    while True:
        for commands in front.receive(HEARTBEAT_SECONDS if loop.idle else 0):
            for command in commands:
                if isinstance(command, Request):
                    loop.add(command)
                else:
                    loop.cancel(command)
        front.send(Report(loop.step(), loop.load))


def _die_with_front() -> None:
    """Only the front holds this process's standard input open, and it never writes to it."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group includes any compiler that is running


if __name__ == "__main__":
    main()
