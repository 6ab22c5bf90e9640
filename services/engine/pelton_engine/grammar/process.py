"""The grammar process. It ends when its connection closes.

In the loop's process, loading the vocabulary would hold the GIL for seconds, and a grammar that
crashed llguidance would take every request with it.
"""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from pelton_engine.grammar.matchers import Matcher, Matchers
from pelton_engine.grammar.messages import (
    Advance,
    Advanced,
    Compile,
    Compiled,
    Masks,
    Ready,
    map_masks,
)

# Far more than a trial has, since llguidance recurses. Only what it touches is ever resident.
_STACK_BYTES = 256 << 20
_COMPILERS = 4


class Server:
    def __init__(self, connection: Connection, masks: Masks, matchers: Matchers) -> None:
        self._connection = connection
        self._masks = masks
        self._matchers = matchers
        self._live: dict[int, Matcher] = {}
        self._sending = threading.Lock()

    def serve(self) -> None:
        compilers = ThreadPoolExecutor(_COMPILERS)
        self._send(Ready())
        while True:
            message = self._connection.recv()
            if isinstance(message, Advance):
                self._send(Advanced(self._matchers.advance(self._live, message, self._masks)))
            elif isinstance(message, Compile):
                compilers.submit(self._compile, message)
            else:
                self._matchers.finish(self._live.pop(message.ticket))

    def _compile(self, request: Compile) -> None:
        try:
            self._live[request.ticket] = self._matchers.start(request)
            self._send(Compiled(request.ticket, ""))
        except Exception as error:  # whatever it is, this request is waiting to hear of it
            self._send(Compiled(request.ticket, str(error) or repr(error)))

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)


def serve(connection: Connection, masks_descriptor: int, folder: Path, vocab_size: int) -> None:
    try:
        matchers = Matchers(folder, vocab_size)
    except Exception as error:  # llguidance documents no type for a vocabulary it cannot use
        connection.send(Ready())
        while True:
            connection.send(Compiled(connection.recv().ticket, str(error)))
    Server(connection, map_masks(masks_descriptor, vocab_size), matchers).serve()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["RUST_MIN_STACK"] = str(_STACK_BYTES)
    threading.stack_size(_STACK_BYTES)
    descriptor, masks_descriptor, vocab_size = map(int, sys.argv[1:4])
    arguments = (Connection(descriptor), masks_descriptor, Path(sys.argv[4]), vocab_size)
    try:
        ThreadPoolExecutor(1).submit(serve, *arguments).result()  # for the sake of its stack
    except (EOFError, ConnectionError):
        os._exit(0)  # without waiting for the compilers


if __name__ == "__main__":
    main()
