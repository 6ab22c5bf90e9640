"""Runs the real `pelton` command on free loopback ports."""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
from prometheus_client.parser import text_string_to_metric_families

import pelton

TIMEOUT = 180  # for things that take a second on an idle machine
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
PELTON = [sys.executable, "-P", "-m", "pelton_cli"]


def _own_ports():
    """Below the range of outgoing connections, any of which could take a port before its server.

    For the same reason each pytest worker has a share of its own, and goes through it in turn.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(15000 + worker, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


_PORTS = _own_ports()


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_for(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def metric(url, name, **labels):
    """One sample from a server's /metrics, summed over the labels that are not given."""
    with urlopen(f"{url}/metrics", timeout=TIMEOUT) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [s for family in families for s in family.samples if s.name == name]
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    assert values, f"there is no metric {name}"
    return sum(values)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """`with Server("--model", folder).ready() as server:`; `command` may name one service."""

    def __init__(self, *args, command="serve", env=None, ports=None, program=PELTON):
        self.ports = ports or (free_port(), free_port(), free_port())
        port, http_port, engine_port = self.ports
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://127.0.0.1:{http_port}"
        self.engine_address = f"127.0.0.1:{engine_port}"
        flags = ["--port", port]
        flags += ["--http-port", http_port] if command != "engine" else []
        flags += ["--engine-port", engine_port] if command == "serve" else []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*program, command, *map(str, [*flags, *args])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def ready(self):
        """Waits for the banner, which is printed once every worker would serve a request."""
        try:
            wait_for(lambda: "pelton is serving" in self.output or self.process.poll() is not None)
            assert self.process.poll() is None
        except AssertionError:
            self.stop()
            raise AssertionError(f"the server did not start:\n{self.output}") from None
        return self

    def client(self, **options):
        return pelton.Client(self.address, **options)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def listeners(self, port):
        """The processes that listen on one of this server's ports."""
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                if any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets):
                    found.append(process)
        return found

    def wait(self):
        return self.process.wait(TIMEOUT)

    def stop(self):
        """As Ctrl-C does."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
