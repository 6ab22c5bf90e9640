"""The process of a rank after the first. It launches the plans that it is sent.

It sends None as a heartbeat, and a StartupError if it cannot load.
"""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from pelton_common.errors import StartupError
from pelton_engine.parallel.processes import CAUSE_SECONDS
from pelton_engine.pipe import HEARTBEAT_SECONDS


def main(rank: int, descriptor: int, rendezvous: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the leader
    gc.disable()  # importing torch goes faster without it
    from pelton_engine.parallel.rank import Setup

    gc.freeze()  # and a full collection of its objects would hold up every rank
    gc.enable()
    leader, sending = Connection(descriptor), threading.Lock()

    def send(message: StartupError | None) -> None:
        with sending:
            leader.send(message)

    threading.Thread(target=_beat_until_orphaned, args=[send], daemon=True).start()
    try:
        setup: Setup = leader.recv()
        runner = setup.load(setup.join(rendezvous, rank))
        while True:
            runner.launch(leader.recv())
    except StartupError as error:
        send(error)
    except (EOFError, ConnectionError):
        time.sleep(CAUSE_SECONDS)  # if another rank is the cause, this one is ended meanwhile
        raise


def _beat_until_orphaned(send: Callable[[None], None]) -> None:
    with suppress(ConnectionError):
        while True:
            send(None)
            time.sleep(HEARTBEAT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
