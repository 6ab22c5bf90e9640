import json
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack

import pytest

from benchmarks.cpu import embedded_engines, make_settings

PEER = """#!/bin/sh
echo "loading" >&2
echo '{"pp": 128, "speed_pp": 1500.5, "speed_tg": 100.5}'
"""


@pytest.mark.slow
def test_the_cpu_benchmark_sets_pelton_beside_a_peer(tmp_path, tiny_model):
    peer, gguf, output = (tmp_path / name for name in ("llama-batched-bench", "f16.gguf", "o.json"))
    peer.write_text(PEER)
    peer.chmod(0o755)
    gguf.touch()
    command = [sys.executable, "-m", "benchmarks.cpu", f"--model={tiny_model}", "--runs=1"]
    command += ["--format=gptq32"]
    command += ["--requests=2", f"--llama-cpp={tmp_path}", f"--gguf={gguf}", f"--output={output}"]
    subprocess.run(command, check=True)

    figures = json.loads(output.read_text())["figures"]
    assert figures.pop("f16") == {"prefill_2": 1500.5, "decode_2": 100.5}
    assert figures.keys() == {"pelton", "embedded", "int8", "gptq32", "gptq32+int8"}
    assert all(min(each["prefill_2"], each["decode_2"]) > 0 for each in figures.values())


def test_no_engine_drafts_beside_a_peer_that_does_not(tmp_path, tiny_model):
    settings = make_settings(Namespace(model=str(tiny_model), runs=1, output=tmp_path / "o.json"))
    with ExitStack() as stack:
        engines = embedded_engines(settings, ["nvfp4"], stack)
    everyone = [settings.engine_options(), *engines.values()]
    assert [options.speculate for options in everyone] == ["off"] * 5
