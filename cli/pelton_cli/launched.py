"""The server behind `pelton.launch`.

Standard input is a socket. A line of JSON on it holds the options, one line back says how the start
went, and the server stops when the socket closes.
"""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pelton.spelling import did_you_mean
from pelton_cli.main import run
from pelton_cli.options.parsing import UnknownOption, UsageError, parse
from pelton_common.errors import StartupError
from pelton_common.logs import LEVEL_VARIABLE
from pelton_common.network import address, bind

_HOST = "127.0.0.1"
_PORTS = ("port", "http_port", "engine_port")
_TLS = ("tls_cert", "tls_key", "tls_client_ca")


def main() -> int:
    tether = socket.socket(fileno=os.dup(0))
    given = json.loads(tether.makefile("rb").readline())
    serving = False

    def report(**news: Any) -> None:
        with suppress(OSError):
            tether.sendall(json.dumps(news).encode() + b"\n")

    def stop_when_released() -> None:
        with suppress(OSError):
            tether.recv(1)
        os.kill(os.getpid(), signal.SIGINT)

    def ready() -> None:
        nonlocal serving
        serving = True
        report(
            address=address(_HOST, args.port),
            api_key=args.control_key or args.api_key,
            url=f"http://{address(_HOST, args.http_port)}/v1",
            model=args.served_name[0] if args.served_name else args.model,
        )

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, before the service takes it over
    threading.Thread(target=stop_when_released, daemon=True).start()
    # While these are bound no other program is handed their ports, yet the services can listen.
    held = {name: bind(_HOST, 0) for name in _PORTS}
    ports = {name: sock.getsockname()[1] for name, sock in held.items()}
    try:
        if fixed := given.keys() & {"host", *_TLS}:
            raise StartupError(f"{min(fixed)} is for `pelton serve`: this server is on loopback")
        for name in _TLS:
            os.environ.pop(f"PELTON_{name.upper()}", None)
        os.environ[LEVEL_VARIABLE] = os.environ.get(LEVEL_VARIABLE) or "warning"
        args = parse(["serve", *_words({"host": _HOST} | ports | given)])
        run(args, on_ready=ready)
    except UnknownOption as error:
        meant = error.meant and repr(_keyword(error.meant))
        report(
            unknown=f"unexpected keyword argument {_keyword(error.option)!r}{did_you_mean(meant)}"
        )
    except (StartupError, UsageError) as error:
        if serving:
            print(f"pelton: {error}", file=sys.stderr)
        report(failure=str(error))
    else:
        return 0
    return 1


def _words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{option}" if value else f"--no-{option}"
        else:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            yield f"--{option}={json.dumps(text) if isinstance(text, dict) else text}"


def _keyword(option: str) -> str:
    return option.removeprefix("--").removeprefix("no-").replace("-", "_")


if __name__ == "__main__":
    sys.exit(main())
