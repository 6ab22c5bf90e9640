"""locust runs in a process of its own, since importing it patches the standard library."""

import itertools
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from loadtest.arrivals import poisson
from pelton.v1 import text_pb2, text_pb2_grpc
from tests.loadtest.locust_run import locust_command
from tests.server import Server, free_port, metric, wait_for

SHORT = ("--run-time=2s", "--prompt-words=8", "--output-tokens=8")


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server("--model", tiny_model).ready() as server:
        yield server


def locust(address, folder, *options):
    done = subprocess.run(locust_command(address, folder, *SHORT, *options), check=False)
    return done.returncode, json.loads((folder / "summary.json").read_text())["stages"][0]


def several_workers():
    port = free_port()
    return ["--processes=2", f"--master-port={port}", f"--master-bind-port={port}"]


def test_arrivals_come_at_each_rate_in_turn():
    random.seed(0)
    arrivals = poisson([10, 40], stage_seconds=200, start=50, share=0.5)
    arrivals = list(itertools.takewhile(lambda arrival: arrival.time < 450, arrivals))
    counts = Counter(arrival.stage for arrival in arrivals)
    assert counts == pytest.approx({"10/s": 1000, "40/s": 4000}, rel=0.1)
    assert all((arrival.time < 250) == (arrival.stage == "10/s") for arrival in arrivals)


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("scenario", ["turns", "long"])
def test_workers_count_the_very_tokens_that_the_server_sent(server, scenario, tmp_path):
    before = metric(server.url, "pelton_generated_tokens_total")
    status, result = locust(server.address, tmp_path, f"--scenario={scenario}", *several_workers())
    assert (status, result["failures"]) == (0, 0)
    sent = metric(server.url, "pelton_generated_tokens_total") - before
    assert result["output_tokens"] == sent > 0
    assert "per output token" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("service", ["text", "engine"])
def test_users_who_hang_up_leave_nothing_running(server, service, tmp_path):
    options = ["--scenario=hang-up", "--output-tokens=32"]
    if service == "engine":
        options += ["--locustfile=loadtest/engine.py", f"--host={server.engine_address}"]
    status, result = locust(server.address, tmp_path, *options)
    assert (status, result["failures"]) == (0, 0)
    assert 0 < result["output_tokens"] < 24 * result["requests"]
    wait_for(lambda: metric(server.url, "pelton_requests_running") == 0)


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("file", ["locustfile.py", "engine.py"])
def test_errors_are_counted_by_status_and_fail_the_run(tiny_model, file, tmp_path):
    with Server("--model", tiny_model, "--max-context", "8").ready() as server:
        address = server.engine_address if file == "engine.py" else server.address
        options = [f"--locustfile=loadtest/{file}", "--prompt-words=100"]
        status, result = locust(address, tmp_path, *options)
    assert status == 1
    assert result["errors"] == {"INVALID_ARGUMENT": result["requests"]}


@pytest.mark.slow
@pytest.mark.alone
def test_time_per_token_allows_for_several_in_a_message_and_a_missed_goal_fails(tmp_path):
    class FourAtATime(text_pb2_grpc.TextServiceServicer):
        def Generate(self, request, context):
            for start in range(0, request.params.max_tokens, 4):
                count = min(4, request.params.max_tokens - start)
                time.sleep(0.05 * count)
                yield text_pb2.GenerateResponse(token_ids=[0] * count)

    server = grpc.server(ThreadPoolExecutor(4))
    text_pb2_grpc.add_TextServiceServicer_to_server(FourAtATime(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        options = ["--output-tokens=24", "--goal-first-token=150"]
        status, result = locust(f"127.0.0.1:{port}", tmp_path, *options)
    finally:
        server.stop(None)
    assert 44 < result["per_token_p50_ms"] < 100  # by message it would be 200
    assert status == 1
    assert "first_token_p99_ms" in result["missed"][0]


@pytest.mark.slow
@pytest.mark.alone
def test_a_sweep_finds_the_highest_rate_that_meets_the_goal(server, tmp_path):
    command = [sys.executable, "-m", "loadtest.sweep", f"--host={server.address}", *SHORT[1:]]
    command += [f"--results={tmp_path}/sweep.json", f"--chart={tmp_path}/sweep.svg"]
    options = ["--rates=4,8", "--stage-time=3", "--users=8", "--goal-first-token=60000"]
    output = subprocess.check_output([*command, *options, *several_workers()], text=True)
    assert output.endswith(": 8 requests/s\n")
    assert "offered load" in (tmp_path / "sweep.svg").read_text()
