"""Every sampling setting, through the whole engine."""

import shutil
from collections import Counter

import pytest
import torch
import transformers

from pelton_engine.engine import FinishReason, SamplingParams
from tests.checkpoints import END_ID, save_checkpoint
from tests.engine.reference import (
    assert_greedy,
    edit_json,
    edit_weights,
    greedy,
    make_engine,
    random_prompt,
    reference_logits,
)

# The logits of the `fixed` engine, whatever came before. Each is exact in bfloat16.
LOGITS = torch.full((512,), -64.0)
LOGITS[10:490:40] = torch.tensor([1, 3, 2, 2.5, 0.5, 0, 1.5, -1, 2.25, 0.25, -0.5, 1.25])
LIKELIEST = 50


@pytest.fixture(scope="module")
def fixed(tmp_path_factory, device):
    def fix_logits(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(1 if "norm" in name or "embed" in name else 0)
        tensors["lm_head.weight"][:, 0] = LOGITS

    folder = save_checkpoint(tmp_path_factory.mktemp("fixed"), num_hidden_layers=1)
    edit_weights(folder, fix_logits)
    return make_engine(folder, device)


@pytest.fixture(scope="module")
def engine(tiny_model, device):
    return make_engine(tiny_model, device)


def draw(engine, requests=1, tokens=100, **params):
    each = [greedy(tokens, **({"temperature": 1, "seed": i} | params)) for i in range(requests)]
    return [token for done in engine.generate([[3]] * requests, each) for token in done.token_ids]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1.0},
        {"temperature": 1.7},
        {"top_k": 4},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.9, "min_p": 0.3, "logit_bias": {11: 66.75}},
    ],
    ids="+".join,
)
def test_sampled_frequencies_match_the_exact_distribution(fixed, params):
    logits = LOGITS.clone()[None]
    for token, bias in params.get("logit_bias", {}).items():
        logits[0, token] += bias
    for name, warper in [
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        if name in params:
            logits = warper(params[name])(None, logits)
    tokens = draw(fixed, requests=32, tokens=64, **params)
    expected = logits[0].softmax(0) * len(tokens)
    counts, possible = torch.tensor(tokens).bincount(minlength=512), expected > 1e-3
    assert counts[~possible].sum() == 0
    chi_square = ((counts - expected).square() / expected)[possible].sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, chi_square / 2) > 1e-3


@pytest.mark.parametrize(
    "params",
    [{"temperature": 1e-6}, {"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_settings_always_give_the_likeliest_token(fixed, params):
    assert set(draw(fixed, requests=4, tokens=25, **params)) == {LIKELIEST}


def test_the_widest_settings_equal_no_filter(fixed):
    widest = {"top_p": 1, "top_k": 2**32 - 1, "min_p": 0, "logit_bias": {10: 0}}
    assert draw(fixed, tokens=30, **widest) == draw(fixed, tokens=30)


def test_each_seed_repeats_itself_and_no_other(fixed):
    seeds = [0, 1, 2**32, 2**63 - 1, 2**64 - 5]
    first, second = ([tuple(draw(fixed, tokens=16, seed=s)) for s in seeds] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(seeds)


def test_a_bias_can_force_or_forbid_any_token(fixed):
    assert draw(fixed, tokens=3, temperature=0, logit_bias={511: 100}) == [511] * 3
    assert draw(fixed, tokens=3, temperature=0, logit_bias={LIKELIEST: -100}) == [130] * 3


@pytest.mark.parametrize("temperature", [0, 0.3, 1, 2.5])
@pytest.mark.parametrize("named", [(), (90, 511, 10, 90)])
@pytest.mark.parametrize("after", [False, True])
def test_log_probabilities_follow_the_temperature_and_the_named_tokens(
    fixed, temperature, named, after
):
    params = {"logprob_token_ids": named, "logprobs_after_temperature": after, "top_k": 3}
    [done] = fixed.generate([[3]], greedy(4, temperature=temperature, logprobs=2, **params))
    expected = (LOGITS.double() / ((after and temperature) or 1)).log_softmax(0).tolist()
    assert [entry.token_id for entry in done.logprobs] == done.token_ids
    for token, value, top_ids, top_values in done.logprobs:
        assert top_ids == list(named or (LIKELIEST, 130))
        wanted = [expected[each] for each in (token, *top_ids)]
        assert [value, *top_values] == pytest.approx(wanted, rel=1e-5, abs=1e-5)


def test_log_probabilities_have_one_value_however_they_are_asked_for(engine):
    def ask(*settings):
        each = [greedy(6, **{"temperature": 0.7, "logprobs": 3} | own) for own in settings]
        return [done.logprobs for done in engine.generate([[5, 6, 7]] * len(each), each)]

    after = {"logprobs_after_temperature": True}
    for base in ({}, after):
        [[likeliest, *_]] = ask(base)
        assert ask(base | {"logprob_token_ids": likeliest.top_token_ids})[0][0] == likeliest
    settings = [{}, after, after | {"logprobs": 0}, after | {"logprobs": None}]
    settings += [{"logprob_token_ids": [9]}, after | {"logprob_token_ids": range(128)}]
    assert ask(*settings) == [ask(each)[0] for each in settings]


def test_scores_from_the_cache_have_the_bits_of_fresh_ones(engine, tiny_model, device):
    prompts = [random_prompt(70, seed=77) + random_prompt(3, seed) for seed in range(4)]
    params = [greedy(2, prompt_logprobs=count) for count in (3, 3, 1, 0)]
    fresh = make_engine(tiny_model, device, prefix_cache=False).generate(prompts, params)
    cached = engine.generate(prompts, params)
    assert [done.end.cached_tokens for done in cached] == [0, 64, 64, 64]
    assert [(done.prompt_logprobs, done.token_ids) for done in cached] == [
        (done.prompt_logprobs, done.token_ids) for done in fresh
    ]


def steered_logits(folder, prompt, output, params):
    """The reference's logits for each output token, after what the request asks for."""
    rows = reference_logits(folder, prompt + output)[len(prompt) - 1 : -1]
    repetition = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)
    for index, row in enumerate(rows):
        row[:] = repetition(torch.tensor([prompt + output[:index]]), row[None])[0]
        for token, count in Counter(output[:index]).items():
            row[token] -= count * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
        for token, bias in params.logit_bias.items():
            row[token] += bias
    return rows


def test_each_request_of_a_batch_gets_its_own_penalties_and_bias(engine, tiny_model):
    favourites = dict.fromkeys(range(20, 28), 5.0)  # so that tokens repeat and penalties bite
    settings = [
        {},
        {"logit_bias": favourites},
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2.0},
        {"presence_penalty": 2.0, "logit_bias": favourites},
        {"frequency_penalty": 0.7, "logit_bias": favourites},
        {"repetition_penalty": 1.5, "frequency_penalty": -0.5, "presence_penalty": 1.0},
    ]
    params = [greedy(30 + index, **each) for index, each in enumerate(settings)]
    prompts = [random_prompt(90 - 9 * index, index) for index in range(len(params))]
    steered, plain = engine.generate(prompts, params), engine.generate(prompts, greedy(30))
    for prompt, own, completion, other in zip(prompts, params, steered, plain, strict=True):
        tokens = completion.token_ids
        assert_greedy(
            engine.runner.dtype_name, steered_logits(tiny_model, prompt, tokens, own), tokens
        )
        assert (tokens[:30] == other.token_ids) == (own is params[0])


@pytest.mark.parametrize(
    "processors",
    [
        {"frequency_penalty": 1.5, "repetition_penalty": 1.2, "logit_bias": {20: 6, 21: 6}},
        {"regex": "([a-f][0-9] )+", "min_tokens": 40, "ignore_eos": False},
    ],
    ids="+".join,
)
def test_steering_carries_over_preemption(engine, tiny_model, device, processors):
    small = make_engine(tiny_model, device, overlaps=True, kv_cache_tokens=96)
    prompts = [random_prompt(20, seed + 100 * len(str(processors))) for seed in range(3)]
    params = greedy(40, temperature=1, **processors)
    assert small.generate(prompts, params) == engine.generate(prompts, params)
    assert small.preemptions > 0


def test_every_declared_end_token_stops_a_request_unless_ignored_or_too_early(
    tiny_model, device, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[7])
    engine = make_engine(folder, device)

    def run(favourites, **params):
        settings = SamplingParams(max_tokens=5, temperature=0, logit_bias=favourites, **params)
        [completion] = engine.generate([[3]], settings)
        return completion.token_ids, completion.end.reason

    order = {7: 100, END_ID: 75, 8: 50, 9: 25}
    assert run(order) == ([7], FinishReason.STOP)
    assert run({END_ID: 100}) == ([END_ID], FinishReason.STOP)
    assert run(order, ignore_eos=True) == ([7] * 5, FinishReason.LENGTH)
    assert run({8: 100}, ignore_eos=True, stop_token_ids=[8]) == ([8], FinishReason.STOP)
    assert run(order, min_tokens=2) == ([8, 8, 7], FinishReason.STOP)
    assert run(order, min_tokens=4, stop_token_ids=[8]) == ([9, 9, 9, 9, 7], FinishReason.STOP)


def test_min_tokens_alone_holds_back_a_stop_token_for_just_that_long(fixed):
    [completion] = fixed.generate([[3]], greedy(9, min_tokens=3, stop_token_ids=[LIKELIEST]))
    assert completion.token_ids == [130, 130, 130, LIKELIEST]
