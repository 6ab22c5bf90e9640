"""The whole engine on a GPU: its accuracy, and the same bits under any load."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from pelton_common.checkpoint import find_checkpoint
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.model.layers import rope
from pelton_engine.options import EngineOptions
from pelton_kernels.cuda.attention_plans import AttentionPlanner
from tests.checkpoints import load_reference, save_checkpoint, save_shape
from tests.engine.reference import SMOLLM2, prompt_scores, random_prompt
from tests.quantized import BlockFp8, quantize

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def llama_1b(tmp_path_factory):
    return save_shape(tmp_path_factory.mktemp("1B"), SHAPES["1B"])


@pytest.fixture(scope="module")
def smollm2():
    return find_checkpoint(SMOLLM2, weights=True)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_attention_heads": 6}
    folder = tmp_path_factory.mktemp("qwen3")
    return save_checkpoint(folder, "qwen3", head_dim=128, max_position_embeddings=8192, **sizes)


def start(folder, **options):
    options = {"kv_cache_tokens": 100_000, **options}
    return Engine(EngineOptions(model=str(folder), device="cuda", **options))


def random_prompts(folder, lengths, seed=0):
    vocab_size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    generator = np.random.default_rng(seed)
    return [generator.integers(3, vocab_size, length).tolist() for length in lengths]


def error_ratio(folder, engine):
    """Mean error in log probability against float32: pelton's over that of transformers' bf16."""
    prompts = random_prompts(folder, [700, 45, 2200])
    params = SamplingParams(max_tokens=100, ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0)
    completions = engine.generate(prompts, params)
    ours = torch.tensor([e.logprob for c in completions for e in c.prompt_logprobs + c.logprobs])

    @torch.no_grad()
    def score(dtype):
        model, scores = load_reference(folder, dtype).cuda(), []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = torch.tensor([prompt + completion.token_ids], device="cuda")
            logprobs = model(ids).logits[0, :-1].float().log_softmax(-1)
            scores.append(logprobs.gather(1, ids[0, 1:, None])[:, 0].cpu())
        return torch.cat(scores)

    exact = score(torch.float32)
    errors = [(values - exact).abs().mean().item() for values in (ours, score(torch.bfloat16))]
    print(f"{folder.name}: pelton {errors[0]:.4f}, transformers {errors[1]:.4f}")
    return errors[0] / errors[1]


@pytest.mark.parametrize("model", ["llama_1b", "smollm2", "wide_heads"])
def test_bf16_is_about_as_accurate_as_in_transformers(model, request):
    folder = request.getfixturevalue(model)
    assert error_ratio(folder, start(folder)) <= 1.5


def test_rope_without_its_scaling_would_fail_that_rule(llama_1b, monkeypatch):
    right = rope.frequencies
    monkeypatch.setattr(rope, "frequencies", lambda r, n: right(replace(r, scalings=()), n))
    assert error_ratio(llama_1b, start(llama_1b)) > 1.5


def answers(completions):
    return [(completion.token_ids, completion.logprobs) for completion in completions]


@pytest.mark.parametrize("model", ["llama_1b", "smollm2", "wide_heads"])
def test_a_request_has_the_same_bits_under_any_load(model, request):
    check_same_bits(request.getfixturevalue(model))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("model", ["llama_1b", "smollm2", "wide_heads"])
@pytest.mark.parametrize("quantize", ["fp8", "fp8-dynamic"])
def test_fp8_keeps_the_same_bits_under_any_load(model, quantize, request):
    check_same_bits(request.getfixturevalue(model), quantize=quantize, kv_dtype="fp8")


@pytest.mark.usefixtures("hopper")
def test_a_checkpoint_that_asks_for_fp8_activations_gets_them_unless_they_are_declined(tmp_path):
    def scores(name, tool, **options):
        engine = start(quantize(save_checkpoint(tmp_path / name), tool), **options)
        return prompt_scores(engine, random_prompt(100))

    silent, asking = scores("silent", BlockFp8(None)), BlockFp8(None, "dynamic")
    assert scores("declined", asking, fp8_activations=False).equal(silent)
    assert not scores("asked", asking).equal(silent)


def check_same_bits(folder, **dtypes):
    prompts = random_prompts(folder, [2030, 1, 130, 610])
    greedy = SamplingParams(max_tokens=60, ignore_eos=True, temperature=0, logprobs=5)
    seeded = replace(greedy, temperature=0.8, top_p=0.9, seed=7)
    params = [seeded, greedy, greedy, replace(seeded, top_k=50)]
    engine = start(folder, **dtypes)
    assert engine.runner.repeatable
    alone = answers(engine.generate([p], s)[0] for p, s in zip(prompts, params, strict=True))

    cached = engine.generate(prompts, params)
    assert cached[0].end.cached_tokens > 2000
    assert answers(cached) == alone

    texts = [prompt + tokens for prompt, (tokens, _) in zip(prompts, alone, strict=True)]
    scored = engine.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=5))
    assert [c.prompt_logprobs[-60:] for c in scored] == [logprobs for _, logprobs in alone]

    # The crowd thins out as it goes, so the four pass through steps of every size.
    crowd = random_prompts(folder, [1 + 37 * i % 300 for i in range(252)], seed=1)
    others = [SamplingParams(max_tokens=1 + i % 60, ignore_eos=True) for i in range(252)]
    for options in ({}, {"graphs": False}, {"step_tokens": 301}):
        engine = start(folder, prefix_cache=False, **options, **dtypes)
        crowded = engine.generate(crowd + prompts, others + params)
        assert answers(crowded[252:]) == alone, options

    engine = start(folder, kv_cache_tokens=2880, step_tokens=97, **dtypes)
    assert answers(engine.generate(prompts, params)) == alone
    assert engine.preemptions > 0


@pytest.mark.parametrize("model", ["llama_1b", "wide_heads"])
@pytest.mark.parametrize("options", [{}, {"graphs": False}], ids=str)
def test_requests_that_share_prefixes_have_the_bits_of_those_that_do_not(model, options, request):
    folder = request.getfixturevalue(model)
    long, short, *own = random_prompts(folder, [4200, 700, *range(1, 81)])
    prompts = [(long if n % 4 else short) + tokens for n, tokens in enumerate(own)]
    params = [
        SamplingParams(max_tokens=5 + n, ignore_eos=True, seed=n, logprobs=2) for n in range(80)
    ]
    apart = answers(start(folder, prefix_cache=False, max_running=16).generate(prompts, params))
    plain = AttentionPlanner._cascade_items
    with patch.object(AttentionPlanner, "_cascade_items", autospec=True) as sharing:
        sharing.side_effect = plain
        assert answers(start(folder, **options).generate(prompts, params)) == apart
    assert sharing.call_count > 40


def test_the_whole_context_is_usable_and_keeps_its_bits(llama_1b):
    engine = start(llama_1b, kv_cache_tokens=131_072)
    (prompt,) = random_prompts(llama_1b, [131_072 - 20])
    params = SamplingParams(temperature=0, ignore_eos=True, logprobs=2)
    (whole,) = engine.generate([prompt], params)
    assert len(whole.token_ids) == 20
    (rest,) = engine.generate([prompt + whole.token_ids[:15]], params)
    assert rest.logprobs == whole.logprobs[15:]


def test_rows_that_pad_a_graph_write_to_no_page_of_the_pool(wide_heads):
    engine = start(wide_heads, kv_cache_tokens=16 * 32, prefix_cache=False)
    params = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0)
    engine.generate(random_prompts(wide_heads, [3] * 8), params)
    pages = engine.runner.kv[0][: engine.capacity.pages].fill_(torch.nan)
    completions = engine.generate(random_prompts(wide_heads, [3] * 5), params)
    assert [len(completion.token_ids) for completion in completions] == [4] * 5
    assert pages.isfinite().any(dim=(1, 2, 4)).sum() == 5 * (3 + 3)
