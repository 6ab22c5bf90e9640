"""Recurrent layers in a whole engine: every path by which a sequence goes back, or comes back."""

import json
from dataclasses import replace
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from pelton_common.errors import CheckpointError
from pelton_engine.engine import SamplingParams
from pelton_engine.estimate import estimate
from pelton_engine.model.families import read_spec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_kernels.types import SAMPLING_ROW
from tests.checkpoints import load_reference, save_checkpoint, save_tokenizer
from tests.engine.reference import (
    assert_scores_as_reference,
    edit_json,
    edit_weights,
    greedy,
    make_engine,
    prompt_scores,
    random_prompt,
)
from tests.engine.test_graphs import GraphsAsOnGpu
from tests.families import FAMILIES, LINEAR, QWEN3_5, save_family

SAMPLED = SamplingParams(max_tokens=40, seed=1, temperature=1, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module", params=["qwen3_5", "nemotron_h"])
def hybrid(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(scope="module")
def uncached(hybrid, device):
    return make_engine(hybrid, device, prefix_cache=False)


def answers(engine, prompts, params):
    return [(each.token_ids, each.logprobs) for each in engine.generate(prompts, params)]


def test_a_row_has_the_same_bits_decoded_and_prefilled(uncached):
    prompt = random_prompt(21)
    [decoded] = uncached.generate([prompt], SAMPLED)
    scores = prompt_scores(uncached, prompt + decoded.token_ids)[len(prompt) - 1 :]
    assert scores.tolist() == [entry.logprob for entry in decoded.logprobs]


@pytest.mark.parametrize("drops_thinking", [False, True])
def test_a_turn_goes_on_from_a_snapshot_with_the_bits_of_a_fresh_start(
    hybrid, device, uncached, drops_thinking
):
    engine, history, shared = make_engine(hybrid, device, overlaps=True), random_prompt(50), 0
    for turn in range(4):
        history += random_prompt(9 + turn, turn)
        asked = [*history, 4, 5, 4]
        [reply] = engine.generate([asked], SAMPLED)
        assert shared - 32 < reply.end.cached_tokens <= shared
        assert [(reply.token_ids, reply.logprobs)] == answers(uncached, [asked], SAMPLED)
        shared = len(history) if drops_thinking else len(asked + reply.token_ids)
        history = history + reply.token_ids[30:] if drops_thinking else asked + reply.token_ids


def test_completions_and_agents_compute_what_they_share_once(hybrid, device, uncached):
    prompts = [random_prompt(100) + random_prompt(40, seed) for seed in (1, 2, 3, 1)]
    params = [replace(SAMPLED, max_tokens=4, seed=seed) for seed in range(4)]
    found = make_engine(hybrid, device).generate(prompts, params)
    assert [each.end.cached_tokens for each in found] == [0, 96, 96, 128]
    assert [(c.token_ids, c.logprobs) for c in found] == answers(uncached, prompts, params)


def test_rejected_drafts_leave_no_trace(hybrid, device, uncached):
    prompts, params = [random_prompt(13)], replace(SAMPLED, max_tokens=70)
    [expected] = answers(uncached, prompts, params)
    predicted = [5 if index % 11 == 10 else token for index, token in enumerate(expected[0])]
    engine = make_engine(hybrid, device, overlaps=True, speculate="ngram")
    assert answers(engine, prompts, replace(params, predicted_token_ids=predicted)) == [expected]
    accepted, drafted = engine.drafts
    assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize("overlaps", [False, True])
def test_late_masks_leave_no_trace(hybrid, device, uncached, overlaps, monkeypatch):
    prompts, params = [random_prompt(15)], replace(SAMPLED, regex="[a-z ]{9000}")
    expected, engine = answers(uncached, prompts, params), make_engine(hybrid, device, overlaps)
    sampler, lateness = engine.runner._forward.sampler, cycle([True, False, False, False, True])

    def settings(*arguments, make=sampler.settings):
        words = make(*arguments)
        words.view(SAMPLING_ROW)["mask_placing"] += next(lateness)
        return words

    monkeypatch.setattr(sampler, "settings", settings)
    assert answers(engine, prompts, params) == expected


def test_padded_and_narrowed_steps_have_the_bits_of_plain_ones(hybrid, monkeypatch):
    prompts = [random_prompt(n, seed=n) for n in (1, 3, 130, 90)]
    params = [greedy(10 + 5 * index, logprobs=2) for index in range(len(prompts))]
    expected = answers(make_engine(hybrid, graphs=False), prompts, params)
    monkeypatch.setattr(devices, "CpuOps", GraphsAsOnGpu)
    assert answers(make_engine(hybrid, overlaps=True, step_tokens=50), prompts, params) == expected


@pytest.mark.slow
def test_no_snapshot_outlasts_a_sleep(hybrid):
    engine, prompts = make_engine(hybrid), [random_prompt(70)]
    expected = answers(engine, prompts, SAMPLED)
    engine.sleep()
    engine.wake()
    assert answers(engine, prompts, SAMPLED) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_it_loads_as_published_and_as_transformers_saves_its_text_model(family, tmp_path):
    published, text = save_family(tmp_path / "published", family), tmp_path / "text"
    expected = prompt_scores(make_engine(published), random_prompt(40))
    AutoModelForCausalLM.from_pretrained(published).save_pretrained(text)
    assert json.loads((text / "config.json").read_text())["model_type"] == f"{family}_text"
    experts = load_reference(published).state_dict().items()

    def as_published(tensors):
        tensors["mtp.fc.weight"] = torch.ones(4, 8)
        tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(8)
        for name in list(tensors):
            if ".experts." in name:
                del tensors[name]
            elif name.endswith(("A_log", "linear_attn.norm.weight")):
                tensors[name] = tensors[name].float()
        tensors |= {name: stack.bfloat16() for name, stack in experts if ".experts." in name}

    edit_weights(published, as_published)
    settings = FAMILIES[family].config["text_config"] | {"attn_output_gate": True}
    settings |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    if family.endswith("moe"):
        del settings["intermediate_size"]
    edit_json(published / "config.json", text_config=settings)
    for folder in (published, text):
        assert prompt_scores(make_engine(folder), random_prompt(40)).equal(expected)


def test_the_cpu_takes_recurrent_heads_of_any_size(tmp_path):
    sizes = {"linear_key_head_dim": 10, "linear_value_head_dim": 21, "linear_conv_kernel_dim": 6}
    folder = save_checkpoint(tmp_path, "qwen3_5_text", **QWEN3_5 | sizes)
    assert_scores_as_reference(make_engine(folder, step_tokens=19), folder, random_prompt(70))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer_types": [LINEAR, LINEAR]}, "no layer is full_attention"),
        ({"layer_types": [LINEAR, "sliding_attention"]}, "layer_types 'sliding_attention'"),
        ({"linear_num_value_heads": 3}, "linear_num_value_heads 3 is no multiple"),
        ({"linear_conv_kernel_dim": 40}, "linear_conv_kernel_dim must be from 2 to 16"),
        ({"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(tmp_path, change, words):
    config = QWEN3_5 | {"model_type": "qwen3_5_text"} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=words):
        read_spec(tmp_path)


def test_the_start_up_lines_and_the_estimate_say_what_the_states_take(hybrid, tmp_path):
    runner = make_engine(hybrid, kv_cache_tokens=512).runner
    [note] = [note for note in runner.notes if note.startswith("recurrent layers")]
    [states], slots = runner.capacity.groups, runner.capacity.slots
    assert f"{slots} running requests" in note and f"{states.states - slots} snapshots" in note
    options = EngineOptions(str(hybrid), "cpu", "float32", kv_cache_tokens=512, max_running=32)
    assert note in estimate(options).notes

    save_tokenizer(tmp_path, 512)
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3.5-0.8B"].config))
    found = estimate(EngineOptions(str(tmp_path), "cpu", kv_cache_tokens=1024, max_running=1))
    state = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)
    assert found.token_bytes == (6 + 1) * 2 * 2 * 256 * 2  # with the MTP head's layer
    assert found.notes[0].startswith("drafts come from MTP, whose weights take about 27")
    assert f"snapshots for the prefix cache at {state / 1e6:.1f} MB" in found.notes[1]
