import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme

from pelton_cli.bench.results import summarize
from pelton_cli.bench.workloads import ALL_WORKLOADS, Timing
from pelton_cli.main import main
from tests.cli.other_server import TEMPLATE_TOKENS, OtherServer
from tests.server import PELTON, TIMEOUT, Server, free_port, is_gone, metric, wait_for

# At this scale `single` is 1 x 8 / 32, and `chat8` is 2 x 128 / 64.
SMALL = ["--scale=0.25", "--runs=1", "--workloads=single,chat8"]
# Only what the `bench` extra has can be imported.
BENCH_INSTALL = """
import sys
for name in ("torch", "numpy", "tokenizers", "huggingface_hub", "grpc_health", "psutil"):
    sys.modules[name] = None
from pelton_cli.main import main
sys.exit(main())
"""


@pytest.fixture
def bench(tmp_path, capsys):
    """Gives the exit status, the JSON if there is any, and all that was printed."""

    def bench(*args):
        path = tmp_path / "results.json"
        try:
            status = main(["bench", f"--output={path}", "--clients=1", *map(str, args)])
        except SystemExit as exit:
            status = exit.code
        return status, path.exists() and json.loads(path.read_text()), "".join(capsys.readouterr())

    return bench


def totals(report, name):
    return [
        (run["input_tokens"], run["output_tokens"]) for run in report["workloads"][name]["runs"]
    ]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_counts_are_those_of_the_servers_own_metrics(bench, tiny_server, protocol):
    def counters():
        names = ("prompt_tokens", "generated_tokens", "cached_tokens")
        counts = [metric(tiny_server.url, f"pelton_{name}_total") for name in names]
        return np.array(counts)

    flags = ["--url", tiny_server.url, "--scale=0.25", "--runs=2", "--workloads=chat8,long"]
    flags += ["--grpc", tiny_server.address] if protocol == "grpc" else []
    before = counters()
    status, report, printed = bench(*flags, "--clients=2", "--no-check-bits")

    assert (status, totals(report, "chat8")) == (0, [(256, 128)] * 2)
    probes = 2 if protocol == "grpc" else 1
    expected = np.array([256, 32, 0]) + 2 * np.array([256, 128, 0]) + probes * np.array([4, 2, 0])
    assert list(counters() - before) == list(expected)  # with the warm-up and the probes
    assert metric(tiny_server.url, "pelton_requests_total", protocol=protocol, outcome="ok") >= 6
    assert re.search(r"^chat8 +2( +[\d,.]+){8}$", printed, re.MULTILINE)
    assert "long            skipped: it needs a context of 8,256 tokens" in printed


@pytest.mark.slow
def test_pelton_keeps_its_bits_and_takes_every_kind_of_workload(bench, tiny_server):
    names = "rollouts,qwen32,chat32_logprobs,chat32_schema"
    flags = ["--url", tiny_server.url, "--scale=0.02", "--runs=1", "--workloads", names]
    status, report, printed = bench(*flags)
    assert status == 0 and "ended early" not in printed
    assert "Answers keep their bits under load" in printed
    assert report["repeatability"]["other_logprobs"] == 0


def test_rates_and_percentiles_match_numpy():
    random = np.random.default_rng(0)
    sent, wait, decode = random.uniform(0.1, 1, (3, 3, 70))
    ended = sent + wait + decode
    runs = [
        [Timing(*times, 11, 5) for times in zip(*run, strict=True)]
        for run in zip(sent, sent + wait, ended, strict=True)
    ]
    result = summarize(ALL_WORKLOADS["chat8"], runs)
    seconds = np.median(ended.max(axis=1) - sent.min(axis=1))
    assert result["output_tokens_per_second"] == pytest.approx(70 * 11 / seconds)
    assert result["input_tokens_per_second"] == pytest.approx(70 * 5 / seconds)
    latencies = {"first_token": wait, "per_token": decode / 10, "request": wait + decode}
    for name, times in latencies.items():
        expected = np.percentile(1000 * times, [50, 90, 99], method="inverted_cdf")
        assert list(result[f"{name}_ms"].values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "flags", "prompts"),
    [
        ({"key": "k"}, ["--api-key=k"], "ids"),
        ({"takes": ("text", "chat"), "models": ("a", "b")}, ["--model=b"], "text"),
        ({"takes": ("chat",), "strict": True, "models": ()}, ["--model=b"], "chat"),
    ],
)
def test_another_server_gets_the_best_form_that_it_takes(bench, settings, flags, prompts):
    with OtherServer(**settings) as server:
        status, report, _ = bench("--url", server.url, *SMALL, *flags)
    assert (status, report["prompts"], report["repeatability"]["same"]) == (0, prompts, True)
    assert totals(report, "chat8") == [(2 * (128 + TEMPLATE_TOKENS * (prompts == "chat")), 128)]
    assert {body["model"] for body in server.served} == {"other" if prompts == "ids" else "b"}
    assert all(("ignore_eos" in body) != server.strict for body in server.served)


@pytest.mark.parametrize(
    ("owner", "status"), [("someone", 0), pytest.param("pelton", 1, marks=pytest.mark.slow)]
)
def test_a_change_in_the_last_bit_is_found(bench, owner, status):
    with OtherServer(owner=owner, drift=2**-23) as server:
        exited, report, printed = bench("--url", server.url, *SMALL)
    assert (exited, report["repeatability"]["same"]) == (status, False)
    assert "0 changed their text and 4 their log probabilities" in printed
    salts = [body["cache_salt"] for body in server.served if not body.get("stream")]
    assert len(set(salts)) == len(salts) == 36


def test_replies_that_end_early_are_counted_as_they_came(bench):
    with OtherServer(stops_after=40) as server:
        status, report, printed = bench("--url", server.url, *SMALL, "--no-check-bits")
    assert (status, totals(report, "chat8")) == (0, [(256, 80)])
    assert re.findall(r"^(\w+) .*ended early: (.*)", printed, re.M) == [
        ("chat8", "80 of 128 tokens")
    ]


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [
        ({"fails_at": 32}, TIMEOUT, "out of memory"),
        pytest.param({"hangs_at": 32}, 3, "silent for 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_failed_workload_has_its_cause_and_the_next_still_runs(bench, fault, timeout, cause):
    flags = [*SMALL, f"--timeout={timeout}", "--no-check-bits"]
    with OtherServer(**fault) as server:
        status, report, printed = bench("--url", server.url, *flags)
    assert status == 1 and "these failed: single\n" in printed
    assert cause in report["workloads"]["single"]["failed"]
    assert totals(report, "chat8") == [(256, 128)]


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"key": "k"}, [], "Give the server's key with --api-key"),
        ({"models": ("a", "b")}, [], "choose with --model from a, b"),
        ({"models": ()}, [], "lists no model"),
        ({}, ["--model=x"], "the model is 'x', but the server has other"),
        ({"takes": ("chat",)}, ["--prompts=ids"], "answers 400: that is not for me"),
        ({"gives_usage": False}, [], "no `usage`"),
        ({}, ["--workloads=chat33"], "'chat33' is not a list, with commas, from single,"),
        ({}, ["--url=http://"], "is not an http or https URL"),
        ({}, ["--timeout=inf"], "is not a number of seconds"),
        ({}, ["--output=no/such/folder.json"], "in a folder that exists"),
        ({}, [f"--tls-ca={__file__}"], "holds no PEM certificate"),
        ({}, ["serve"], "has no mode 'serve'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_measured(bench, settings, flags, cause):
    with OtherServer(**settings) as server:
        status, report, printed = bench("--url", server.url, *flags)
    assert status in (1, 2) and not report
    assert cause in printed


def test_each_wrong_port_of_pelton_is_explained(bench, tiny_server):
    assert "is that port gRPC's?" in bench("--url", f"http://{tiny_server.address}")[2]
    printed = bench("--url", tiny_server.url, "--grpc", tiny_server.engine_address)[2]
    assert "this port is the engine's" in printed


@pytest.mark.slow
def test_a_terminal_shows_the_tokens_of_a_request_that_is_still_open():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with OtherServer(hangs_at=32) as server:
        command = [*PELTON, "bench", "--url", server.url, *SMALL, "--timeout=60"]
        with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            shown = b""
            while b" 17/48 " not in shown:  # the warm-up's 16, and one of the run's 32
                shown += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
    os.close(ours)


def test_it_needs_no_torch_and_says_when_no_server_answers():
    url = f"http://127.0.0.1:{free_port()}/v1"
    command = [sys.executable, "-c", BENCH_INSTALL, "bench", "--url", url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 1
    assert done.stderr.startswith(f"pelton: no answer from {url}/models")


def test_the_manual_gives_every_workloads_size():
    page = (Path(__file__).parents[2] / "docs/operating/bench.md").read_text().replace(",", "")
    for name, workload in ALL_WORKLOADS.items():
        assert f"`{name}`" in page
        if size := re.search(rf"\| `{name}` \| (\d+) \D (\d+) / (\d+) ", page):
            count, prompt, output = map(int, size.groups())
            assert workload.lengths == [(prompt, output)] * count


@pytest.mark.slow
def test_ctrl_c_keeps_the_results_so_far_and_ends_its_own_server(tiny_model, tmp_path):
    path = tmp_path / "results.json"
    flags = ["--device=cpu", "--api-key=k", "--workloads=single,mixed256", "--runs=1"]
    command = [*PELTON, "bench", tiny_model, *flags, f"--output={path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes) as process:
        assert any(line.startswith("single ") for line in process.stdout)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in process.communicate(timeout=TIMEOUT)[1]
    assert process.returncode == 128 + signal.SIGINT
    assert totals(json.loads(path.read_text()), "single") == [(32, 128)]
    wait_for(lambda: all(map(is_gone, family)))


@pytest.mark.slow
def test_both_protocols_work_with_tls_and_a_key(bench, tiny_model, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = [tiny_model, "--device=cpu", "--api-key=k", "--tls-cert", pem, "--tls-key", pem]
    with Server(*flags).ready() as server:
        flags = ["--url", server.url.replace("http", "https"), "--grpc", server.address]
        status, _, printed = bench(*flags, "--api-key=k")
        assert status == 1 and "CERTIFICATE_VERIFY_FAILED" in printed
        status, report, _ = bench(*flags, "--api-key=k", "--tls-ca", ca, *SMALL)
    assert (status, totals(report, "chat8")) == (0, [(256, 128)])
