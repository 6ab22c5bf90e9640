"""Mixtures of experts where their routing is lopsided, and as they are stored and shrunk."""

import shutil

import pytest
import torch

from pelton_common.errors import CheckpointError
from pelton_kernels.cpu import CpuOps
from pelton_kernels.reference.moe import route
from tests.checkpoints import load_reference
from tests.engine.reference import (
    assert_greedy_as_reference,
    assert_same_bits_alone_and_together,
    assert_scores_as_reference,
    edit_weights,
    greedy,
    make_engine,
    prompt_scores,
    random_prompt,
)
from tests.families import experts, save_family

PROMPT = random_prompt(300)


@pytest.fixture(params=["qwen3_moe", "granite_moe"])
def family(request):
    return request.param


@torch.no_grad()
def save_steered(folder, family, chosen, liking, *, listens, unused=()):
    """The stream's first value is kept positive, so that `liking` acts as the router's bias.

    Unless it `listens`, that is all the router goes by. An `unused` expert gives NaN.
    """
    model = load_reference(save_family(folder, family, **experts(chosen, len(liking))))
    for name, values in model.named_parameters():
        if "embed_tokens" in name:
            values[:, 0] = 2
        elif "o_proj" in name:
            values[0] = 0
        elif "down_proj" in name:
            values[:, 0] = 0
            values[list(unused)] = torch.nan
        elif name.endswith(("gate.weight", "router.weight")):
            values *= listens
            values[:, 0] = torch.tensor(liking)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def assert_as_reference(engine, folder):
    assert_scores_as_reference(engine, folder, PROMPT)
    assert_greedy_as_reference(engine, folder, PROMPT, *engine.generate([PROMPT], greedy(4)))
    assert_same_bits_alone_and_together(engine)


def test_every_token_may_take_the_same_expert(tmp_path, family, device):
    save_steered(tmp_path, family, 1, [0, 0, 0, 9, 0], listens=False, unused=(0, 1, 2, 4))
    assert_as_reference(make_engine(tmp_path, device), tmp_path)


def test_an_expert_may_have_no_token(tmp_path, family, device):
    save_steered(tmp_path, family, 2, [-9, 0, 0, -9, 0, 0, -9], listens=True, unused=(0, 3, 6))
    assert_as_reference(make_engine(tmp_path, device), tmp_path)


def test_a_tie_goes_to_the_lowest_expert(tmp_path, family, device):
    # Every real logit is below those of the rows that pad the router.
    tied, decided = [-2, -0.5, -0.5, -0.5, -0.25, -0.5], [-2, -0.5, -0.5, -2, -0.25, -2]
    engine = make_engine(save_steered(tmp_path / "tied", family, 3, tied, listens=False), device)
    assert_as_reference(engine, save_steered(tmp_path / "other", family, 3, decided, listens=False))


@pytest.mark.parametrize("family", ["qwen3_moe", "granite_moe", "mixtral"])
def test_each_way_of_storing_experts_gives_the_same_bits(tmp_path, family):
    published = save_family(tmp_path / "published", family)
    in_memory = shutil.copytree(published, tmp_path / "in_memory")
    load_reference(published, torch.bfloat16).save_pretrained(in_memory, save_original_format=False)
    for folder, stacked in ((published, False), (in_memory, True)):
        assert (b"experts.gate_up_proj" in (folder / "model.safetensors").read_bytes()) == stacked
    assert prompt_scores(make_engine(published), PROMPT).equal(
        prompt_scores(make_engine(in_memory), PROMPT)
    )


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.71.up_proj.weight"
    edit_weights(save_family(tmp_path, "qwen3_moe"), lambda tensors: tensors.pop(name))
    with pytest.raises(CheckpointError, match=f"lack {name},"):
        make_engine(tmp_path)


def test_quantized_experts_stay_close_and_repeatable(tmp_path, device):
    folder = save_family(tmp_path, "granite4 with experts")
    plain = prompt_scores(make_engine(folder, device), PROMPT)
    engine = make_engine(folder, device, quantize="int8" if device == "cpu" else "fp8")
    assert 0 < (prompt_scores(engine, PROMPT) - plain).abs().mean() < 0.15 * plain.std()
    assert_same_bits_alone_and_together(engine)


def test_random_weights_spread_a_prompt_over_the_experts(tmp_path, monkeypatch):
    loads, mix = [], CpuOps.moe

    def count(ops, x, mixture, *rest):
        chosen, _ = route(ops.linear(x, mixture.router), mixture)
        loads.append(chosen.flatten().bincount(minlength=mixture.count).float())
        return mix(ops, x, mixture, *rest)

    save_family(tmp_path, "qwen3_moe", num_hidden_layers=12, **experts(2, 16))
    engine = make_engine(tmp_path, random_weights=True)
    monkeypatch.setattr(CpuOps, "moe", count)
    prompt_scores(engine, PROMPT)
    assert len(loads) == 12
    assert all(load.min() > 0 and load.max() < 2 * load.mean() for load in loads)
