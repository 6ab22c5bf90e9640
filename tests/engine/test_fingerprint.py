"""Engines that would answer differently have different fingerprints, and copies have one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pelton_engine
from pelton_engine import fingerprint
from pelton_engine.assembly import load
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import build
from tests.checkpoints import save_checkpoint


def fingerprint_of(folder, **options):
    options = {"device": "cpu", "kv_cache_tokens": 64, "max_running": 2, **options}
    return load(EngineOptions(str(folder), **options)).description.served.fingerprint_with()


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def test_paths_shards_and_settings_of_speed_leave_it_as_it_is(tmp_path):
    whole = save_checkpoint(tmp_path / "whole")
    sharded = save_checkpoint(tmp_path / "sharded", max_shard_size="200KB")
    edit(sharded / "config.json", transformers_version="4.0.0")
    speed = {"kv_cache_tokens": 128, "max_running": 3, "speculate": "ngram", "prefix_cache": False}
    assert fingerprint_of(whole) == fingerprint_of(sharded, **speed) != ""


def test_each_setting_that_changes_results_changes_it(folder):
    options = [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantize": "int8"}]
    options += [{"random_weights": True}, {"max_context": 32}]
    found = [fingerprint_of(folder, **each) for each in options]
    for name, settings in [
        ("config.json", {"rms_norm_eps": 1e-3}),
        ("generation_config.json", {"top_p": 0.5}),
        ("generation_config.json", {"eos_token_id": [2, 9]}),
    ]:
        edit(folder / name, **settings)
        found.append(fingerprint_of(folder))
    assert len({*found}) == len(found)


def test_another_release_or_instruction_set_changes_it(folder, monkeypatch, tmp_path):
    found = [fingerprint_of(folder)]
    monkeypatch.setattr(build, "instruction_sets", lambda: ["portable"])
    found.append(fingerprint_of(folder))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    found.append(fingerprint_of(folder))
    copy = shutil.copytree(Path(fingerprint.__file__).parent, tmp_path / "engine")
    monkeypatch.setattr(pelton_engine, "__path__", [str(copy)])
    monkeypatch.setattr(build, "_release", build._release.__wrapped__)
    assert fingerprint_of(folder) == found[-1], "where it is installed does not count"
    (copy / "loop.py").write_text("another release")
    found.append(fingerprint_of(folder))
    assert len({*found}) == len(found)


@pytest.mark.parametrize("sampled_bytes", [8 << 20, 16 << 10])
def test_a_change_to_any_one_tensor_changes_it(folder, monkeypatch, sampled_bytes):
    monkeypatch.setattr(fingerprint, "_SAMPLED_BYTES", sampled_bytes)
    weights, found = load_file(folder / "model.safetensors"), {fingerprint_of(folder)}
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    for tensor in weights.values():
        tensor[-1] += 1
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / "model.safetensors")
        found.add(fingerprint_of(folder))
    assert len(found) == len(weights) + 1
