"""`pelton serve` as a child process."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import grpc
import psutil

from benchmarks.settings import Settings
from pelton.v1 import common_pb2, text_pb2, text_pb2_grpc


@dataclass(frozen=True, slots=True)
class Server:
    pid: int
    start_seconds: float  # from the launch to the first token


@contextmanager
def running_server(settings: Settings, **environment: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "pelton_cli", "serve", f"--model={settings.checkpoint}"]
    environment |= {
        "PELTON_PORT": str(settings.port),
        "PELTON_HTTP_PORT": str(settings.http_port),
        "PELTON_ENGINE_PORT": str(settings.engine_port),
    }
    log = settings.report.path.with_suffix(".log")
    launched = time.monotonic()
    with log.open("a") as output:
        process = subprocess.Popen(
            [*command, *settings.serve_args],
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        while not _gives_a_token(settings):
            if process.poll() is not None or time.monotonic() > launched + settings.timeout:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.03)
        yield Server(process.pid, time.monotonic() - launched)
    finally:
        family = process_tree(process.pid)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        kill(family)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _gives_a_token(settings: Settings) -> bool:
    request = text_pb2.GenerateRequest(
        token_ids=text_pb2.TokenIds(ids=range(32)),
        params=common_pb2.SamplingParams(max_tokens=1, temperature=0),
    )
    # A channel of its own each time, since a used one backs off before it connects again.
    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"127.0.0.1:{settings.port}", options) as channel:
        try:
            list(text_pb2_grpc.TextServiceStub(channel).Generate(request, timeout=settings.timeout))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                return False
            raise
    return True
