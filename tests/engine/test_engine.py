"""The embedded engine against transformers, however its requests are scheduled."""

import math
import os
import shutil
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.engine import FinishReason, InvalidRequest, SamplingParams
from tests.engine.reference import (
    SMOLLM2,
    STORY,
    assert_greedy_as_reference,
    edit_weights,
    greedy,
    make_engine,
    random_prompt,
    reference_logits,
)

GATED = pytest.mark.skipif(not os.environ.get("HF_TOKEN"), reason="needs HF_TOKEN")
MODELS = [
    "tiny",
    pytest.param(SMOLLM2, id="SmolLM2", marks=pytest.mark.slow),
    pytest.param("meta-llama/Llama-3.2-1B-Instruct", marks=[pytest.mark.slow, GATED]),
]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tiny_model):
    """A checkpoint, and a prompt of over three pages."""
    if request.param == "tiny":
        return tiny_model, random_prompt(60)
    folder = find_checkpoint(request.param, TOKENIZER_FILES, weights=True)
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(STORY).ids[:60]


@pytest.fixture(scope="module")
def engine(tiny_model, device):
    return make_engine(tiny_model, device)


def check_greedy(engine, folder, prompts, max_tokens=20):
    completions = engine.generate(prompts, greedy(max_tokens))
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == max_tokens
        assert_greedy_as_reference(engine, folder, prompt, completion)
    return completions


def test_greedy_tokens_are_the_references_alone_cached_and_among_others(model, device):
    folder, prompt = model
    engine = make_engine(folder, device)
    [cold], [warm] = (check_greedy(engine, folder, [prompt]) for _ in range(2))
    assert (cold.end.cached_tokens, warm.end.cached_tokens) == (0, 48)
    check_greedy(engine, folder, [prompt[index + 1 : 20 + 2 * index] for index in range(17)])


def test_greedy_tokens_are_the_references_when_the_prompt_is_chunked(model, device):
    folder, prompt = model
    check_greedy(make_engine(folder, device, step_tokens=13), folder, [prompt, prompt[3:]])


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_greedy_tokens_are_the_references_after_preemption(model, device, prefix_cache):
    folder, prompt = model
    engine = make_engine(
        folder, device, overlaps=True, kv_cache_tokens=96, prefix_cache=prefix_cache
    )
    check_greedy(engine, folder, [prompt[:20], prompt[20:40], prompt[-20:]], max_tokens=40)
    assert engine.preemptions > 0


def test_log_probabilities_of_prompt_and_output_are_the_references(tiny_model, device):
    engine, prompt = (
        make_engine(tiny_model, device, step_tokens=24, max_running=4),
        random_prompt(50),
    )
    # They are those of the model, whatever steers the choice.
    steered = {"temperature": 0.7, "frequency_penalty": 1, "logit_bias": {7: 3}}
    params = [greedy(6, logprobs=20, prompt_logprobs=20, **steered), greedy(6, logprobs=0)]
    completion, other, silent = engine.generate([prompt, [5], [6]], [*params, greedy(6)])
    tokens = prompt + completion.token_ids
    entries = completion.prompt_logprobs + completion.logprobs
    assert [entry.token_id for entry in entries] == tokens[1:]
    tolerance = 1e-3 if device == "cpu" else 0.4
    for entry, row in zip(
        entries, reference_logits(tiny_model, tokens)[:-1].log_softmax(1), strict=True
    ):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=tolerance)
        assert entry.top_logprobs == pytest.approx(row.topk(20).values.tolist(), abs=tolerance)
        assert entry.top_logprobs == pytest.approx(row[entry.top_token_ids].tolist(), abs=tolerance)
        top = dict(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
        assert top.get(entry.token_id, entry.logprob) == entry.logprob
    assert [len(entry.top_token_ids) for entry in other.logprobs] == [0] * 6
    assert other.prompt_logprobs == silent.logprobs == []


def test_a_request_has_the_same_output_alone_and_anywhere_in_a_batch(tiny_model, device):
    engine, prompt = make_engine(tiny_model, device, prefix_cache=False), random_prompt(37)
    assert engine.runner.repeatable
    settings = [
        {},
        {"temperature": 0.9, "top_p": 0.9, "seed": 5},
        {"temperature": 1.2, "top_k": 30, "repetition_penalty": 1.3},
        {"temperature": 1, "min_p": 0.05, "logit_bias": {9: 2}},
        {"temperature": 1, "regex": "[a-z ]{40}"},
        {"presence_penalty": 1, "min_tokens": 9, "ignore_eos": False},
        {"temperature": 2, "prompt_logprobs": 1},
    ]
    params = [greedy(16, logprobs=2, **each) for each in settings]
    others = [random_prompt(5 + 11 * index, index + 1) for index in range(len(params))]
    for own in params:
        [alone] = engine.generate([prompt], own)
        first, *_, last = engine.generate([prompt, *others, prompt], [own, *params, own])
        assert alone.token_ids == first.token_ids == last.token_ids
        assert alone.logprobs == first.logprobs == last.logprobs


def test_completions_of_one_prompt_share_its_pages_and_each_follows_its_seed(engine):
    prompt = random_prompt(70, seed=11)
    params = [greedy(12, temperature=1, seed=seed) for seed in range(4)]
    together = engine.generate([prompt] * 4, params)
    assert [completion.end.cached_tokens for completion in together] == [0, 64, 64, 64]
    assert len({tuple(completion.token_ids) for completion in together}) == 4
    for completion, own in zip(together, params, strict=True):
        assert engine.generate([prompt], own)[0].token_ids == completion.token_ids


def test_a_prompt_cancelled_midway_leaves_only_written_pages_in_the_cache(tiny_model, device):
    engine, prompt = (
        make_engine(tiny_model, device, overlaps=True, step_tokens=32),
        random_prompt(96),
    )
    for layer in engine.runner.kv:
        layer.fill_(math.nan)
    steps = engine.stream([prompt], greedy(8, prompt_logprobs=0))
    next(steps)
    steps.close()
    [completion] = check_greedy(engine, tiny_model, [prompt])
    assert completion.end.cached_tokens == 32


def test_logits_that_are_not_finite_fail_that_request_alone(tiny_model, device, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    engine, healthy = (
        make_engine(folder, device, overlaps=True, kv_cache_tokens=256),
        random_prompt(20),
    )
    ways = [{}, {"temperature": 1}, {"frequency_penalty": 1}, {"regex": "a+"}]
    params = [greedy(4, **way) for way in ways] + [greedy(0, prompt_logprobs=0), greedy(30)]
    *failed, spared = engine.generate([[5, 0, 6]] * 5 + [healthy], params)
    for completion in failed:
        assert (completion.end.reason, completion.token_ids) == (FinishReason.ERROR, [])
        assert "not finite" in completion.end.error
    assert len(spared.token_ids) == 30
    assert_greedy_as_reference(engine, tiny_model, healthy, spared)


def test_a_stream_yields_a_token_a_step_and_one_batch_runs_at_a_time(engine):
    prompts = [[4, 5], [6]]
    steps = engine.stream(prompts, [greedy(3), greedy(5)])
    outputs = [list(next(steps))]
    with pytest.raises(RuntimeError, match="still streaming"):
        engine.generate(prompts, greedy(1))
    outputs += map(list, steps)
    assert [len(step) for step in outputs] == [2, 2, 2, 1, 1]
    tokens = [out.token_ids[0] for step in outputs for out in step if out.request_id == 1]
    assert tokens == engine.generate(prompts, greedy(5))[1].token_ids


def test_a_bad_request_raises_and_leaves_the_engine_usable(engine):
    for prompts, params in [
        ([[3], [3, -7]], greedy(1)),
        ([[3]], [greedy(1)] * 2),
        ([[3], [3]], [greedy(2000), SamplingParams(regex="(")]),
    ]:
        with pytest.raises(InvalidRequest):
            engine.generate(prompts, params)
    assert len(engine.generate([[3]], greedy(2))[0].token_ids) == 2


@pytest.mark.parametrize("launches", [1, 2, 3])
def test_an_interrupt_in_mid_step_leaves_the_engine_usable(engine, tiny_model, launches):
    launch, left = engine.runner.launch, iter(range(launches - 1, -1, -1))

    def interrupted(plan):
        if not next(left):
            raise KeyboardInterrupt
        return launch(plan)

    prompt = random_prompt(40, seed=launches)
    with patch.object(engine.runner, "launch", interrupted), pytest.raises(KeyboardInterrupt):
        engine.generate([prompt], greedy(8))
    check_greedy(engine, tiny_model, [prompt])
