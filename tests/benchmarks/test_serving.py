import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from benchmarks.report import Report
from benchmarks.shapes import SHAPES
from pelton_cli.bench.workloads import WORKLOADS, Timing
from tests.checkpoints import save_tokenizer


def benchmark(folder, *args):
    save_tokenizer(folder, 512)
    command = [sys.executable, "-m", "benchmarks.serving", "--shape=tiny", "--runs=1"]
    command += [f"--tokenizer={folder}/tokenizer.json", f"--checkpoints={folder}"]
    done = subprocess.run([*command, f"--output={folder}/results.json", *args], check=False)
    return done.returncode, json.loads((folder / "results.json").read_text())


def test_the_1b_shape_has_the_sizes_of_llama():
    shape = SHAPES["1B"]
    norms = (2 * len(shape.spec.layers) + 1) * shape.spec.hidden_size
    assert shape.step_bytes() // 2 + norms == 1_235_814_400
    assert shape.kv_bytes == 32 * 1024


def test_a_figure_is_tokens_over_the_time_until_the_last_request_ends():
    timings = [Timing(10 + i / 10, 11, 12 + i / 3.5, 256) for i in range(8)]
    assert WORKLOADS["chat8"].figures(timings) == {"chat8": 8 * 256 / 4}
    assert WORKLOADS["prefill"].figures([Timing(0, 1, 2, 1)] * 64) == {"prefill": 64 * 2048 / 2}
    long = WORKLOADS["long"].figures([Timing(1, 1.5, 3.5, 257)])
    assert long == {"long_first_token": 0.5, "long_decode": 128}


def test_a_run_that_lost_tokens_gives_no_figure():
    with pytest.raises(RuntimeError, match="asked for 128 tokens and received 127"):
        WORKLOADS["single"].figures([Timing(0, 1, 2, 127)])


def test_times_and_rates_are_both_shown_as_a_share_of_the_limit(tmp_path):
    report = Report(tmp_path / "results.json")
    report.begin()
    report.add_medians("pelton", [{"single": rate, "long_first_token": 0.4} for rate in (1, 9, 8)])
    report.add_medians("limit", [{"single": 10, "long_first_token": 0.1}])
    single, long = report.table().splitlines()[2:]
    assert "80.0%" in single
    assert "25.0%" in long


@pytest.mark.slow
def test_every_part_gives_figures_and_they_can_be_drawn(tmp_path):
    (tmp_path / "peer.json").write_text('{"rival": {"single": 639}}')
    parts = ["limit", "served", "transformers", "embedded", "gap", "host-memory", "start"]
    parts += ["batch", "adapters", "update"]
    options = ["--scale=0.01", "--workloads=all", "--clients=2", f"--peer={tmp_path}/peer.json"]
    status, results = benchmark(tmp_path, *options, "--parts", *parts)

    assert (status, results["failures"]) == (0, [])
    figures = results["figures"]
    workloads = {*WORKLOADS, "long_first_token", "long_decode"} - {"long"}
    for name in [*workloads, "mixed256_batch", "worst_gap", "host_memory", "start"]:
        assert figures["pelton"][name] > 0
    assert figures["limit"].keys() >= workloads
    training = {"chat32_lora", "chat32_lora_idle", "update", "sleep_wake"}
    assert figures["embedded"].keys() == training | workloads - {"chat32_http", "chat32_tools"}
    assert figures["transformers"]["single"] > 0

    chart = tmp_path / "chart.svg"
    command = [sys.executable, "-m", "benchmarks.chart", tmp_path / "results.json", chart]
    subprocess.run(command, check=True)
    assert "rival" in chart.read_text()


@pytest.mark.slow
def test_a_shape_with_a_tower_gives_figures_for_images(tmp_path):
    options = ["--shape=tiny-vision", "--parts=images", "--scale=0.05", "--clients=1"]
    status, results = benchmark(tmp_path, *options)
    assert (status, results["failures"]) == (0, [])
    assert all(
        results["figures"]["pelton"][name] > 0 for name in ("image1", "image64", "image_gap")
    )


@pytest.mark.slow
def test_a_failed_part_is_reported_and_the_others_still_run(tmp_path):
    status, results = benchmark(tmp_path, "--parts", "served", "limit", "--", "--no-such-flag")
    assert status == 1
    assert "no-such-flag" in results["failures"][0]
    assert results["figures"]["limit"]["single"] > 0


@pytest.mark.slow
@pytest.mark.alone
def test_a_part_that_takes_too_long_is_ended(tmp_path):
    benchmark(tmp_path, "--parts")
    status, results = benchmark(tmp_path, "--parts=embedded", "--runs=1000", "--timeout=4")
    assert (status, results["failures"]) == (1, ["embedded: over the limit of 4 s"])


@pytest.mark.slow
def test_the_llama_3_tokenizer_gives_metas_ids(tmp_path):
    from benchmarks.llama3_tokenizer import write_tokenizer

    write_tokenizer(tmp_path / "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode("Hello, world!<|eot_id|>").ids == [128000, 9906, 11, 1917, 0, 128009]
    assert tokenizer.get_vocab_size() == SHAPES["1B"].vocab_size
