"""Starts a server that lives as long as its client."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from pelton.client import Client
from pelton.errors import LaunchError

_STOP_SECONDS = 15.0


def launch(model: str | os.PathLike[str] | None = None, **options: Any) -> "LaunchedClient":
    """Serve `model` on free loopback ports, and return a client of it once it is ready.

    The options are those of `pelton serve`, as in `max_context=4096, prefix_cache=False`. The
    server ends when the client is closed or this process ends, however it does.
    """
    given = {name: v for name, v in ({"model": model} | options).items() if v is not None}
    server = _Server()
    try:
        report = server.start(given)
    except BaseException:
        server.stop()
        raise
    return LaunchedClient(server, **report)


class LaunchedClient(Client):
    """`url` is the base URL for OpenAI's clients, and `model` the name that they ask for."""

    def __init__(
        self, server: "_Server", address: str, api_key: str | None, url: str, model: str
    ) -> None:
        super().__init__(address, api_key=api_key)
        self.url, self.model = url, model
        self._server = server

    def close(self) -> None:
        super().close()
        self._server.stop()


class _Server:
    """The other end is pelton_cli/launched.py."""

    def __init__(self) -> None:
        self._tether, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pelton_cli.launched"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C at a prompt interrupts a call, not the server
            )

    def start(self, options: dict[str, Any]) -> dict[str, Any]:
        line = b""
        with suppress(ConnectionError), self._tether.makefile("rb") as replies:
            self._tether.sendall(json.dumps(options, default=os.fspath).encode() + b"\n")
            line = replies.readline()
        if not line:
            raise LaunchError(f"the server ended with exit status {self._process.wait()}")
        report: dict[str, Any] = json.loads(line)
        if "unknown" in report:
            raise TypeError(report["unknown"])
        if "failure" in report:
            raise LaunchError(report["failure"])
        return report

    def stop(self) -> None:
        with suppress(OSError):  # it was stopped before
            self._tether.shutdown(socket.SHUT_RDWR)  # also for any fork that holds a copy
        self._tether.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
