"""What a load takes of memory, and what it says on the way."""

import itertools
import logging
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from pelton_common.errors import StartupError
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading import progress
from pelton_engine.model.loading.parameters import list_parameters, stored_shapes
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import preflight
from tests.engine.reference import edit_json, make_engine
from tests.engine.service import Service, fake_model
from tests.families import experts, save_family

GB = 10**9
QWEN3_30B = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936, "head_dim": 128}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("large"), "qwen3_moe")
    edit_json(folder / "config.json", **QWEN3_30B, **experts(8, 128))
    return folder


@pytest.mark.parametrize(
    ("options", "free", "words"),
    [
        (
            {},
            {"cpu": 40},
            "62.3 GB of memory to load, and 40.0 GB is free; use --quantize int8 (31.8 GB)",
        ),
        ({"tensor_parallel": 2}, {"cpu": 40}, "; use --quantize int8 (31.8 GB)"),
        (
            {"dtype": "float32"},
            {"cpu": 70},
            "; drop --dtype float32 (62.3 GB), or use --quantize int8 (33.1 GB)",
        ),
        ({}, {"cpu": 20}, "; no flag saves enough, so use a smaller model"),
        (
            {},
            {"cuda": 24, "cpu": 70},
            "; use --tensor-parallel 4 (15.6 GB), or use --device cpu (62.3 GB)",
        ),
        (
            {},
            {"cuda": 40, "cpu": 8},
            "--quantize fp8 (31.8 GB), or use --tensor-parallel 2 (31.2 GB)",
        ),
    ],
)
def test_a_refusal_gives_the_size_and_only_flags_that_help(
    large, monkeypatch, options, free, words
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in free)
    monkeypatch.setattr(preflight, "free_bytes", lambda device: free[device.type] * GB)
    with pytest.raises(StartupError, match=f"{re.escape(words)}$"):
        preflight.check_room(read_spec(large), EngineOptions(**options))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_no_machine_holds_is_refused_before_it_is_loaded(tmp_path, device, ranks):
    edit_json(save_family(tmp_path, "granite_moe") / "config.json", num_local_experts=10**9)
    with pytest.raises(StartupError, match=r"needs [\d,.]+ GB"):
        make_engine(tmp_path, device, random_weights=True, tensor_parallel=ranks)


def test_only_a_long_load_reports_its_progress(tiny_model, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "pelton_engine")
    for seconds, lines in ((1, []), (7, ["loaded 1 of 2 layers; about 7 s to go"])):
        clock = SimpleNamespace(monotonic=itertools.count(0, seconds).__next__)
        monkeypatch.setattr(progress, "time", clock)
        make_engine(tiny_model)
        assert caplog.messages == lines


def test_what_a_load_logs_reaches_the_services_log():
    with Service(fake_model(warning="100% loaded")) as service:
        service.ready().process.terminate()
        assert service.exit() == (0, "100% loaded\n")


MEASURE_PEAK = """
import re, sys, torch
from pathlib import Path
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader

def peak_after_reading(folder):
    load = Loader(Checkpoint(Path(folder)), None, torch.device("cpu"), torch.bfloat16)
    for key in load.source.table:
        load.tensor(key).max()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

small, *others = map(peak_after_reading, sys.argv[1:])
print(others[-1] - small)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc").exists(), reason="measures Linux's resident memory")
def test_the_host_holds_a_few_layers_of_a_checkpoint_at_a_time(tiny_model, tmp_path):
    folders = [tmp_path / "apart", tmp_path / "stacked"]
    for folder in folders:
        save_family(folder, "granite_moe")
        edit_json(folder / "config.json", num_hidden_layers=32, intermediate_size=512)
        shapes = stored_shapes(
            list_parameters(read_spec(folder)), [] if folder.name == "apart" else None
        )
        tensors = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        save_file(tensors, folder / "model.safetensors")
    command = [sys.executable, "-c", MEASURE_PEAK, tiny_model, *folders]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    layers = growth / ((folders[0] / "model.safetensors").stat().st_size / 32)
    print(f"the peak is {layers:.1f} layers")
    assert layers < 10
