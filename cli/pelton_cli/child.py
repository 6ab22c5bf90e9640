"""The main module of a supervised process. It dies with its parent, however the parent dies."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from pelton_common.errors import StartupError
from pelton_common.logs import configure_logs

BEAT_SECONDS = 1.0


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, before the service takes it over
    os.set_inheritable(descriptor, False)
    # A duplicate, so that the parent sees the pipe close only when this process is really gone.
    pipe, sending = Connection(os.dup(descriptor)), threading.Lock()

    def send(message: Any) -> None:
        with sending, suppress(OSError):
            pipe.send(message)

    def beat_until_orphaned() -> None:
        while not pipe.poll(BEAT_SECONDS):  # the parent sends nothing more, so news is its death
            send(None)
        os.killpg(0, signal.SIGKILL)

    target, log_format = pipe.recv()
    threading.Thread(target=beat_until_orphaned, daemon=True).start()
    configure_logs(log_format)
    try:
        target(send)
    except StartupError as error:
        send(error)
        sys.exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
