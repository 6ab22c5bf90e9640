"""`pelton serve` on a real model, with its processes killed, frozen and signalled."""

import signal
from contextlib import suppress

import grpc
import psutil
import pytest

from tests.calls import failure, fetch, is_serving, joined
from tests.server import TIMEOUT, Server, is_gone, wait_for

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 2000, "ignore_eos": True, "seed": 7, "temperature": 1, "timeout": TIMEOUT}
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@pytest.fixture
def serve(tiny_folder):
    flags = ["--model", tiny_folder, "--device", "cpu", "--dtype", "float32", "--workers", 1]
    return lambda *more, **options: Server(*flags, *more, env={"OMP_NUM_THREADS": "1"}, **options)


def engine_frontend(server):
    return wait_for(lambda: server.listeners(server.ports[2]))[0]


def engine_loop(server):
    return wait_for(engine_frontend(server).children)[0]


def worker(server):
    return wait_for(lambda: server.listeners(server.ports[0]))[0]


def catch_mid_stream(server, client, **options):
    """Returns a long stream and its first piece, with the engine's loop stopped."""
    loop = engine_loop(server)
    pieces = client.generate("hi", **LONG, **options)
    first = next(pieces)
    loop.suspend()
    return loop, first, pieces


def test_ctrl_c_leaves_no_process_behind(serve):
    with serve().ready() as server, server.client() as client:
        assert f"Try: pelton generate --address {server.address}" in server.output
        processes, pieces = server.descendants(), client.generate("hi", **LONG)
        next(pieces)
        assert server.stop() == 0
        assert len(processes) == 3
        wait_for(lambda: all(map(is_gone, processes)), 10)  # a killed front's loop ends by itself
        assert "Traceback" not in server.output


def test_sigterm_lets_a_running_request_finish(serve):
    with serve().ready() as server, server.client() as client:
        processes = server.descendants()
        loop, first, pieces = catch_mid_stream(server, client)
        server.process.terminate()
        wait_for(lambda: not is_serving(server.address))
        loop.resume()
        assert len(joined([first, *pieces]).token_ids) == LONG["max_tokens"]
        assert server.wait() == 0 and all(map(is_gone, processes))


def test_no_child_outlives_its_parent_and_the_ports_come_free(serve):
    ports = None
    for sign, loading in ((signal.SIGINT, True), (signal.SIGKILL, True), (signal.SIGKILL, False)):
        with serve(ports=ports) as server:
            ports = server.ports
            engine_loop(server) if loading else server.ready()
            processes = server.descendants()
            server.process.send_signal(sign)
            wait_for(lambda: all(map(is_gone, processes)), 10)  # noqa: B023
            assert "Traceback" not in server.output


@pytest.mark.parametrize("victim", [engine_loop, engine_frontend])
def test_a_stream_survives_its_engine_with_the_very_same_text(serve, victim):
    options = {"frequency_penalty": 0.5, "repetition_penalty": 1.1}
    with serve("--resume-timeout", TIMEOUT).ready() as server, server.client() as client:
        undisturbed = joined(client.generate("hi", **LONG, **options))
        loop, first, pieces = catch_mid_stream(server, client, **options)
        victim(server).kill()
        wait_for(lambda: fetch(server, "/health").status == 503)
        resumed = joined([first, *pieces])
        assert (resumed.text, resumed.token_ids) == (undisturbed.text, undisturbed.token_ids)
        assert resumed.end.usage.completion_tokens == LONG["max_tokens"]
        assert is_gone(loop) and "restarting it" in server.output


def test_without_resuming_a_hung_engine_or_a_dead_worker_ends_the_stream(serve):
    with serve("--resume-timeout", 0, "--stall-timeout", 5).ready() as server:
        with server.client() as client:
            loop, _, pieces = catch_mid_stream(server, client)
            assert failure(pieces).code == UNAVAILABLE
            wait_for(lambda: is_gone(loop) and is_serving(server.address))

            loop, _, pieces = catch_mid_stream(server, client)
            worker(server).kill()
            loop.resume()
            assert failure(pieces).code == UNAVAILABLE
        wait_for(lambda: is_serving(server.address))


def test_frozen_processes_end_their_streams_and_are_replaced(serve):
    with serve("--resume-timeout", 0).ready() as server, server.client() as client:
        front, text = engine_frontend(server), worker(server)
        _, _, pieces = catch_mid_stream(server, client)
        front.suspend()
        assert failure(pieces).code == UNAVAILABLE
        assert not is_serving(server.address)
        text.suspend()
        assert failure(client.generate("hi", **LONG)).code == UNAVAILABLE
        wait_for(lambda: is_gone(front) and is_gone(text))
        wait_for(lambda: is_serving(server.address))
        assert server.output.count("is frozen") == 2


def test_a_child_that_keeps_dying_ends_the_server(serve):
    with serve().ready() as server:
        front, command = engine_frontend(server), psutil.Process(server.process.pid)

        def kill_workers_until_it_gives_up():
            with suppress(psutil.NoSuchProcess):
                for child in command.children():
                    if child != front:
                        child.kill()
            return server.process.poll() is not None

        wait_for(kill_workers_until_it_gives_up)
        assert server.wait() == 1 and is_gone(front)
        assert server.output.count("restarting it") == 5 and "giving up" in server.output
