"""The main module of a supervised process."""

import signal
import sys
from contextlib import suppress
from typing import Any

from pelton_common.children import LEAVING_SIGNAL, attach, start_beating
from pelton_common.errors import StartupError
from pelton_common.logs import configure_logs


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, before the service takes it over
    signal.signal(LEAVING_SIGNAL, signal.SIG_IGN)
    supervisor = attach()

    def send(message: Any) -> None:
        with suppress(ConnectionError):
            supervisor.send(message)

    try:
        target, kept, log_format = next(iter(supervisor))
    except ConnectionError:
        return
    start_beating(supervisor)
    configure_logs(log_format)
    try:
        target(send, kept)
    except StartupError as error:
        send(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
