"""The self-test passes on sound kernels, and names one that is broken."""

import shutil
import textwrap

import pytest
import torch

from pelton_cli.main import main
from pelton_common.errors import StartupError
from pelton_engine import self_test
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_engine.trial import examine
from pelton_kernels import build
from pelton_kernels.audit import Audit
from pelton_kernels.cpu import CpuOps
from pelton_kernels.cuda import CudaOps
from tests.families import FAMILIES
from tests.quantized import QUANTIZED, save_row
from tests.retrieval.models import MODELS
from tests.towers import TOWERS, save_tower

BACK_ENDS = {"cpu": CpuOps, "cuda": CudaOps}


def save(folder, kind, name):
    if kind == "retrieval":
        MODELS[name](folder)
        return folder
    return (save_tower if kind == "tower" else save_row)(folder, name)


def failures(folder, device, **options):
    lines = examine(EngineOptions(model=str(folder), device=device, **options), Audit())
    return {line.subject: line.finding for line in lines if not line.passes}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("text", name) for name in FAMILIES),
        *(pytest.param("text", name, marks=row.marks) for name, row in QUANTIZED.items()),
        *(("tower", name) for name in TOWERS),
        *(("retrieval", name) for name in MODELS),
    ],
)
def test_every_kind_of_model_passes(tmp_path, device, kind, name):
    assert failures(save(tmp_path, kind, name), device) == {}


@pytest.mark.parametrize(
    ("op", "kind", "name"),
    [
        ("gated_gemm", "text", "llama"),
        ("attention", "text", "gemma3"),
        ("gated_delta_rule", "text", "qwen3_5"),
        ("encoder_attention", "tower", "idefics3"),
        ("add_layer_norm", "retrieval", "bert"),
    ],
)
def test_an_op_with_a_few_wrong_values_is_named(tmp_path, device, monkeypatch, op, kind, name):
    sound = getattr(BACK_ENDS[device], op)

    def broken(*args, **keywords):
        result = sound(*args, **keywords)
        result[-1, -16:] = 0
        return result

    monkeypatch.setattr(BACK_ENDS[device], op, broken)
    found = failures(save(tmp_path, kind, name), device)
    assert f"are wrong, the worst in {op}(" in found.pop(op)
    assert found.keys() <= {"batches"}


def test_an_op_may_add_to_the_residual_that_it_reads(tmp_path, monkeypatch):
    """As a GPU's experts do, where the CPU's return their result."""
    returning = CpuOps.residual_moe

    def adding(self, x, norm, experts, batch, extra, residual):
        residual += returning(self, x, norm, experts, batch, extra, residual)

    def added(self, x, weight, residual):
        residual += self.linear(x, weight)

    monkeypatch.setattr(CpuOps, "residual_moe", adding)
    monkeypatch.setattr(CpuOps, "residual_gemm", added)
    assert failures(save_row(tmp_path, "mixtral"), "cpu") == {}


def test_a_last_bit_that_follows_the_batch_is_found(tiny_model, device, monkeypatch):
    sound = BACK_ENDS[device].attention

    def unsteady(*args, **keywords):
        result = sound(*args, **keywords)
        result.view(torch.int16)[:, 0] ^= len(result) % 2
        return result

    monkeypatch.setattr(BACK_ENDS[device], "attention", unsteady)
    assert failures(tiny_model, device).keys() == {"batches"}


@pytest.fixture
def records(tmp_path, monkeypatch):
    """An untested card, and a cache that has the kernels but no results."""
    cache = tmp_path / "cache"
    cache.mkdir()
    shutil.copy(build.build(), cache)
    monkeypatch.setenv("PELTON_KERNEL_CACHE", str(cache))
    monkeypatch.setattr(self_test, "_has_untested_card", lambda: True)
    return lambda: list(cache.glob("self-tests/*"))


def break_children(folder, monkeypatch, body):
    """Python runs sitecustomize.py in each new process."""
    code = f"""
    from pelton_kernels.cpu import CpuOps
    from pelton_kernels.cuda import CudaOps

    def attention(self, q, *_):
        {body}

    CpuOps.attention = CudaOps.attention = attention
    """
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "reported"),
    [
        ("return q.flatten(1).clone()", r"FAILED +attention .* in attention\(q=bfloat16"),
        ("import ctypes; ctypes.string_at(0)", r"Segmentation fault(?s:.*)in attention"),
    ],
    ids=["wrong", "crash"],
)
def test_a_failure_stops_the_start_with_a_report(
    tiny_model, records, tmp_path, monkeypatch, body, reported
):
    break_children(tmp_path, monkeypatch, body)
    options = {"model": str(tiny_model), "kv_cache_tokens": 256}
    with pytest.raises(StartupError, match=rf"--no-self-test(?s:.*)torch 2(?s:.*){reported}"):
        Engine(EngineOptions(**options))
    assert not records()
    Engine(EngineOptions(**options, self_test=False))


@pytest.mark.slow
def test_a_pass_is_remembered_for_its_model_alone(
    tiny_model, records, tmp_path, monkeypatch, capsys
):
    assert main(["check", "--kernels", str(tiny_model)]) == 0
    assert "ok       attention" in capsys.readouterr().out
    break_children(tmp_path, monkeypatch, "raise RuntimeError('ran again')")
    Engine(EngineOptions(model=str(tiny_model), kv_cache_tokens=256))
    other = save_row(tmp_path / "other", "qwen3")
    with pytest.raises(StartupError, match="ran again"):
        Engine(EngineOptions(model=str(other), kv_cache_tokens=256))
    assert len(records()) == 1
