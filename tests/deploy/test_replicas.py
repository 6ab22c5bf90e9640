"""deploy/replicas.yml, with the real HAProxy."""

import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.request import urlopen

import grpc
import pytest

import pelton
from pelton.v1 import engine_pb2, engine_pb2_grpc
from tests.deploy.containers import Compose, compose_config
from tests.loadtest.locust_run import locust_command
from tests.server import TIMEOUT, metric, wait_for

pytestmark = pytest.mark.slow

REPLICAS = (1, 2)


@pytest.fixture(scope="module")
def stack(images, tiny_model, tmp_path_factory):
    config = compose_config("deploy/replicas.yml", PELTON_MODEL=str(tiny_model))
    with Compose(config, images, tmp_path_factory.mktemp("volumes")) as stack:
        stack.up("proxy")
        yield stack


@pytest.fixture
def client(stack):
    """One connection to the proxy."""
    with pelton.Client(stack.published(50051)) as client:
        client.wait_until_ready(TIMEOUT)
        wait_for(lambda: running(stack) == [0, 0])
        for replica in REPLICAS:
            wait_for_traffic(stack, replica, lambda: list(client.generate("Hi", max_tokens=1)))
        yield client


def running(stack, replicas=REPLICAS):
    counts = []
    for replica in replicas:
        address = stack.containers[f"engine-{replica}"].address
        with grpc.insecure_channel(f"{address}:50052") as channel:
            stub = engine_pb2_grpc.EngineServiceStub(channel)
            counts.append(stub.GetEngineInfo(engine_pb2.GetEngineInfoRequest()).running)
    return counts


def wait_for_traffic(stack, replica, send=lambda: None):
    url = f"http://{stack.containers[f'tokenizer-{replica}'].address}:8000"
    before = metric(url, "pelton_generated_tokens_total")
    wait_for(lambda: (send(), metric(url, "pelton_generated_tokens_total") > before)[1])


def refuses_connections(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) != 0


def open_streams(client, count, cleanup):
    streams = [client.generate("Hello", ignore_eos=True) for _ in range(count)]
    for stream in streams:
        next(cleanup.enter_context(closing(stream)))
    return streams


def test_calls_on_one_connection_are_shared_and_hanging_up_frees_them(stack, client):
    with ExitStack() as cleanup:
        open_streams(client, 6, cleanup)
        assert running(stack) == [3, 3]
    wait_for(lambda: running(stack) == [0, 0], 10)


def test_http_goes_through_the_proxy(stack, client, tiny_model):
    with urlopen(f"http://{stack.published(8000)}/v1/models") as response:
        assert json.load(response)["data"][0]["id"] == str(tiny_model)


def test_restarting_the_replicas_in_turn_fails_no_request(stack, client, tmp_path):
    options = ["--users=4", "--run-time=9m", "--prompt-words=8", "--output-tokens=16", "--rate=10"]
    command = locust_command(stack.published(50051), tmp_path, *options)
    with subprocess.Popen(command) as locust:
        try:
            for replica in REPLICAS:
                wait_for_traffic(stack, replica)
                assert stack.stop(f"tokenizer-{replica}") == stack.stop(f"engine-{replica}") == 0
                stack.up(f"tokenizer-{replica}")
                wait_for_traffic(stack, replica)
        finally:
            locust.send_signal(signal.SIGTERM)
    (stage,) = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert (locust.returncode, stage["errors"]) == (0, {})
    assert stage["requests"] > 20


def test_killing_a_replica_fails_only_the_streams_it_held(stack, client):
    failed = []

    def read(stream):
        try:
            while not finished.is_set():
                next(stream)
        except pelton.Error:
            failed.append(stream)

    finished = threading.Event()
    with ExitStack() as cleanup, ThreadPoolExecutor(6) as readers:
        for stream in open_streams(client, 6, cleanup):
            readers.submit(read, stream)
        try:
            assert running(stack) == [3, 3]
            address = stack.containers["tokenizer-1"].address
            for name in ("tokenizer-1", "engine-1"):
                stack.containers.pop(name).kill()
            # A call that a worker takes while it dies is one that the replica held.
            wait_for(lambda: len(failed) >= 3 and refuses_connections(address, 50051))
            for _ in range(10):
                list(client.generate("Hi", max_tokens=2))
            assert running(stack, [2]) == [3]
        finally:
            finished.set()
    assert len(failed) == 3
    stack.up("tokenizer-1")
