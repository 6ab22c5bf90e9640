"""With --kv-dtype fp8, a checkpoint's own scales keep large keys and values from saturating."""

from unittest.mock import Mock

import pytest
import torch

from pelton_engine.runtime import device as devices
from pelton_kernels.reference import ReferenceOps
from tests.adapters import peft_scores, save_adapter
from tests.engine.families.test_adapters import PROMPT, scores
from tests.engine.reference import edit_weights, make_engine
from tests.families import save_family
from tests.quantized import floats, nvfp4, quantize

GAIN = 2.0**11


@pytest.fixture
def start(device, monkeypatch, request):
    """The CPU has no FP8 cache, but the plain-torch ops do."""
    if device == "cuda":
        request.getfixturevalue("hopper")
    else:
        monkeypatch.setattr(devices, "load_backend", lambda *_: (ReferenceOps(), Mock(shapes=())))
    return lambda folder, **options: make_engine(folder, device, graphs=False, **options)


def enlarge(tensors):
    """Keys and values grow, and the model computes what it did."""
    for name, tensor in tensors.items():
        if ".k_proj." in name or ".v_proj." in name:
            tensor *= GAIN
        elif ".q_proj." in name or ".o_proj.weight" in name:
            tensor /= GAIN


def add_scales(folder, spellings, scale):
    def add(tensors):
        for layer in {name.partition(".self_attn")[0] for name in tensors if "self_attn" in name}:
            tensors |= {f"{layer}.self_attn.{each}": scale.clone() for each in spellings}

    edit_weights(folder, add)


@pytest.mark.parametrize(
    ("spellings", "tool"),
    [
        (["k_proj.k_scale", "v_proj.v_scale"], nvfp4()),
        (["k_scale", "v_scale"], floats("channel")),
        (["kv_scale"], None),
    ],
    ids=["modelopt", "compressed-tensors", "one for both"],
)
def test_large_keys_and_values_need_their_scales(start, tmp_path, spellings, tool):
    edit_weights(save_family(tmp_path, "llama with biases"), enlarge)
    folder = quantize(tmp_path, tool) if tool else tmp_path
    expected = scores(start(folder))
    assert (scores(start(folder, kv_dtype="fp8")) - expected).abs().mean() > 0.5
    add_scales(folder, spellings, torch.tensor(GAIN / 60))
    assert (scores(start(folder, kv_dtype="fp8")) - expected).abs().mean() < 0.1
    assert scores(start(folder)).equal(expected)


@pytest.mark.parametrize("family", ["phi4", "qwen3_5", "gemma4 with layer inputs and shared KV"])
def test_a_scale_reaches_norms_gates_shared_kv_and_adapters(start, tmp_path, family):
    """A scale that is far too small shows that it is used at all."""
    base = save_family(tmp_path / "base", family)
    adapter = save_adapter(tmp_path / "adapter", base)
    expected = peft_scores(base, adapter, PROMPT)

    def error():
        found = scores(start(base, kv_dtype="fp8", lora={"a": adapter}), "a")
        return (found - expected).abs().mean()

    unscaled = error()
    add_scales(base, ["k_scale", "v_scale"], torch.tensor([0.03, 0.1]))
    assert error() < 1.3 * unscaled
    add_scales(base, ["k_scale", "v_scale"], torch.tensor(1e-4))
    assert error() > 2 * unscaled
