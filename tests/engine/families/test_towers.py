"""How towers are loaded, skipped and updated, and what drafters make of images."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from pelton_engine.engine import InvalidRequest
from pelton_engine.estimate import estimate
from pelton_engine.options import EngineOptions
from tests.checkpoints import load_reference, save_checkpoint
from tests.engine.pictures import (
    answers,
    assert_image_scores_as_reference,
    illustrated,
    image_scores,
)
from tests.engine.reference import edit_weights, greedy, make_engine, prompt_scores, random_prompt
from tests.quantized import BlockFp8, floats, integers, quantize
from tests.towers import TOWERS, save_tower


def saved(folder, name):
    return folder, illustrated(save_tower(folder, name), TOWERS[name].sizes)


@pytest.mark.parametrize(
    ("name", "tool", "matrices"),
    [
        ("qwen3_vl", BlockFp8((64, 64)), r".*(_proj|qkv|attn\.proj|merger.*fc\d)\.weight"),
        ("ministral3", integers(4, 32), r".*([qkvo]_proj|gate_proj|up_proj|linear_\d)\.weight"),
        ("idefics3", floats("channel"), r".*(_proj|fc\d|\.proj)\.weight"),
    ],
)
def test_a_quantized_tower_matches_its_dequantized_twin(tmp_path, device, name, tool, matrices):
    folder, prompt = saved(tmp_path, name)
    engine = make_engine(quantize(folder, tool, matrices), device, fp8_activations=False)
    assert_image_scores_as_reference(engine, folder, prompt)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("qwen3_5", ("model.visual.", "model.language_model.visual.")),
        ("gemma3", ("vision_tower.", "model.vision_tower.vision_model.")),
    ],
)
def test_a_tower_is_found_under_other_names(tmp_path, name, spelling):
    def respell(tensors):
        names = [each for each in tensors if each.startswith(spelling[0])]
        assert names
        for each in names:
            tensors[each.replace("vision_model.", "").replace(*spelling)] = tensors.pop(each)

    folder, prompt = saved(tmp_path, name)
    expected = image_scores(make_engine(folder), prompt)
    edit_weights(folder, respell)
    assert image_scores(make_engine(folder), prompt).equal(expected)


@pytest.mark.parametrize("tool", [None, BlockFp8((64, 64))], ids=["plain", "fp8"])
def test_experts_may_be_stored_with_their_inputs_first(tmp_path, tool):
    """As Qwen3-VL's are published."""

    def turn(tensors):
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}

    folder, prompt = saved(tmp_path, "qwen3_vl_moe")
    if tool:
        quantize(folder, tool, r".*experts.*_proj$")
    expected = image_scores(make_engine(folder), prompt)
    edit_weights(folder, turn)
    engine = make_engine(folder)
    assert image_scores(engine, prompt).equal(expected)
    if not tool:
        engine.update_weights(load_file(folder / "model.safetensors"))
        assert image_scores(engine, prompt).equal(expected)


def test_without_its_tower_a_checkpoint_still_serves_text(tmp_path, caplog):
    folder, prompt = saved(tmp_path, "qwen3_5")
    expected = prompt_scores(make_engine(folder), random_prompt(20))
    skipping = make_engine(folder, language_model_only=True)
    edit_weights(folder, lambda tensors: tensors.pop("model.visual.merger.norm.bias"))
    for engine in (skipping, make_engine(folder)):
        assert prompt_scores(engine, random_prompt(20)).equal(expected)
        with pytest.raises(InvalidRequest, match="no vision tower"):
            image_scores(engine, prompt)
    assert "only text is served" in caplog.text and "lack visual.merger.norm.bias" in caplog.text


def test_an_estimate_counts_the_tower(tmp_path):
    options = {"model": str(save_tower(tmp_path, "qwen2_5_vl")), "device": "cpu"}
    seeing, blind = (estimate(EngineOptions(**options, language_model_only=s)) for s in (0, 1))
    parameters = load_reference(tmp_path).model.visual.num_parameters()
    assert seeing.weight_bytes - blind.weight_bytes == 2 * parameters
    assert any("the vision tower takes" in note for note in seeing.notes)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 with clipped matrices"])
def test_an_update_reaches_the_tower_and_outdates_its_features(tmp_path, device, name):
    folder, prompt = saved(tmp_path, name)
    engine = make_engine(folder, device)
    before = image_scores(engine, prompt)

    def is_tower(name):
        return "vis" in name

    edit_weights(folder, lambda t: t.update({k: v * 1.25 for k, v in t.items() if is_tower(k)}))
    tensors = load_reference(folder, torch.bfloat16).state_dict()
    engine.update_weights({name: each for name, each in tensors.items() if not is_tower(name)})
    assert image_scores(engine, prompt).equal(before), "a text model alone leaves the tower"
    engine.update_weights(tensors)
    expected = image_scores(make_engine(folder, device), prompt)
    assert image_scores(engine, prompt).equal(expected) and not expected.equal(before)
    del tensors[next(filter(is_tower, tensors))]
    with pytest.raises(InvalidRequest, match="lacks"):
        engine.update_weights(tensors)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_drafter_on_the_device_changes_no_bit(tmp_path, device, name):
    folder, prompt = saved(tmp_path, name)
    drafter = save_checkpoint(tmp_path / "drafter")
    params = greedy(16, logprobs=2)
    start = partial(make_engine, folder, device, dtype="bfloat16", step_tokens=24)
    drafting = start(speculate=str(drafter), draft_tokens=3)
    assert answers(drafting, [prompt], params) == answers(start(), [prompt], params)
    assert drafting.drafts[1]
