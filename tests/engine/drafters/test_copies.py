"""Speculation on a real model changes no token and no log probability."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from pelton_engine.engine import SamplingParams
from tests.checkpoints import save_checkpoint
from tests.engine.reference import edit_weights, greedy, make_engine, random_prompt

FAVOURITES = {20: 9.0, 21: 9.0}  # so that a random model repeats itself, but not always
PARAMS = [
    greedy(60, logprobs=3, logit_bias=FAVOURITES),
    greedy(60, logprobs=0, logit_bias=FAVOURITES, temperature=0.8, top_p=0.9, seed=3),
    greedy(60, logprobs=1, logit_bias=FAVOURITES, stop_token_ids=[21], min_tokens=25),
    greedy(40, logprobs=1, logit_bias=FAVOURITES, frequency_penalty=0.2),
    greedy(40, logprobs=1, temperature=1, regex="(#[01])+"),
    greedy(60, logprobs=2, prompt_logprobs=2),
]
PROMPTS = [random_prompt(12 + 5 * index, index) for index in range(len(PARAMS))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Deep enough that its first layer is cheap enough to draft for it."""
    return save_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def plain(model, device):
    engine = make_engine(model, device, prefix_cache=False)
    assert engine.runner.repeatable
    return engine.generate(PROMPTS, PARAMS)


@pytest.fixture(scope="module", params=["ngram", "model"])
def speculate(request, model, tmp_path_factory):
    if request.param == "ngram":
        return "ngram"
    whole = load_file(model / "model.safetensors")  # the draft model is its first layer
    folder = save_checkpoint(tmp_path_factory.mktemp("draft"), num_hidden_layers=1)
    edit_weights(folder, lambda tensors: tensors.update({name: whole[name] for name in tensors}))
    return str(folder)


@pytest.mark.parametrize("overlaps", [False, True])
def test_outputs_are_exactly_equal_alone_together_preempted_and_after_cancels(
    model, device, plain, speculate, overlaps
):
    engine = make_engine(model, device, overlaps, speculate=speculate, kv_cache_tokens=112)
    for layer in engine.runner.kv:
        layer.fill_(torch.nan)
    steps = engine.stream(PROMPTS, PARAMS)
    for _ in range(12):
        next(steps)
    steps.close()
    alone = [engine.generate([p], own)[0] for p, own in zip(PROMPTS, PARAMS, strict=True)]
    for completions in (alone, engine.generate(PROMPTS, PARAMS)):
        for completion, expected in zip(completions, plain, strict=True):
            assert completion.token_ids == expected.token_ids
            assert completion.logprobs == expected.logprobs
            assert completion.prompt_logprobs == expected.prompt_logprobs
            assert completion.end._replace(cached_tokens=0) == expected.end
    accepted, drafted = engine.drafts
    assert 0 < accepted < drafted
    assert engine.preemptions > 0


@pytest.fixture(scope="module")
def copying(model, device):
    return make_engine(model, device, speculate="ngram")


@pytest.mark.parametrize(
    "processors",
    [
        {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"regex": "([a-f] [0-9]{2},)+"},
        {"regex": "[a-z]{3,}", "min_tokens": 30, "frequency_penalty": 1, "logit_bias": {2: 50}},
    ],
)
def test_drafts_are_checked_under_penalties_and_grammars(model, device, copying, processors):
    params = SamplingParams(max_tokens=60, seed=1, logprobs=1, **processors)
    [expected] = make_engine(model, device).generate(PROMPTS[:1], params)
    predicted = [5 if index % 13 == 12 else t for index, t in enumerate(expected.token_ids)]
    before, _ = copying.drafts
    for completion in copying.generate(
        PROMPTS[:1] * 4, replace(params, predicted_token_ids=predicted)
    ):
        assert (completion.token_ids, completion.logprobs) == (
            expected.token_ids,
            expected.logprobs,
        )
    assert copying.drafts[0] > before


def test_tokens_that_a_grammar_forces_are_drafted(model, device, copying):
    text = "".join(map(chr, range(ord("A"), ord("Z") + 1))) + "0123456789"  # nothing to copy
    params = greedy(36, regex=f"[#%]{text}", logprobs=1)
    [expected] = make_engine(model, device).generate([[3]], params)
    before, _ = copying.drafts
    [completion] = copying.generate([[3]], params)
    assert (completion.token_ids, completion.logprobs) == (expected.token_ids, expected.logprobs)
    assert copying.drafts[0] > before


def test_off_drafts_nothing(model):
    engine = make_engine(model, speculate="off")
    engine.generate(PROMPTS[:1], PARAMS[0])
    assert engine.drafts == (0, 0)
