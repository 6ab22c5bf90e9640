"""Sliding windows in a whole engine: the memory that they save, and the prefixes that they keep."""

import json

import pytest
import torch

from benchmarks.shapes import SHAPES
from pelton_common.errors import StartupError
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device
from tests.checkpoints import save_tokenizer
from tests.engine.reference import (
    assert_greedy_as_reference,
    edit_weights,
    greedy,
    make_engine,
    prompt_scores,
    random_prompt,
)
from tests.engine.test_graphs import GraphsAsOnGpu
from tests.families import save_family


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("gemma4"), "gemma4 with layer inputs and shared KV")


@pytest.mark.parametrize("family", ["gemma3", "mistral with a window"])
def test_a_text_far_longer_than_the_windows_pool_runs_and_is_found_again(tmp_path, family):
    folder, prompt = save_family(tmp_path, family), random_prompt(700)
    engine = make_engine(folder, max_running=1, step_tokens=32)
    [windows] = engine.runner.capacity.groups
    assert windows.pages * PAGE_TOKENS < len(prompt) / 2
    [first] = engine.generate([prompt], greedy(60))
    assert_greedy_as_reference(engine, folder, prompt, first)

    longer = [*prompt, *first.token_ids, 5, 6]
    [second] = engine.generate([longer], greedy(8))
    assert second.end.cached_tokens == 752
    assert_greedy_as_reference(engine, folder, longer, second)


def test_a_window_that_the_context_never_fills_needs_no_pool(tmp_path):
    folder = save_family(tmp_path, "mistral with a window")
    short, whole = make_engine(folder, max_context=50), make_engine(folder, kv_cache_tokens=None)
    assert not short.runner.capacity.groups
    assert whole.runner.capacity.max_context == 2048
    assert prompt_scores(short, random_prompt(49)).equal(prompt_scores(whole, random_prompt(49)))


def test_a_gpu_refuses_a_window_shorter_than_a_page():
    spec = SHAPES["gemma3-4B"].with_values(sliding_window=15).spec
    with pytest.raises(StartupError, match=r"window of at least 16 tokens, not 15.*--device cpu"):
        device.check_support(spec, EngineOptions(), torch.device("cuda"))


def test_padded_and_narrowed_steps_have_the_bits_of_plain_ones(sharing, monkeypatch):
    prompts = [random_prompt(n, seed=n) for n in (1, 3, 130, 90)]
    params = [greedy(20 + 9 * index, logprobs=2) for index in range(len(prompts))]
    expected = make_engine(sharing, graphs=False).generate(prompts, params)
    monkeypatch.setattr(device, "CpuOps", GraphsAsOnGpu)
    found = make_engine(sharing, overlaps=True, step_tokens=50).generate(prompts, params)
    assert [each.logprobs for each in found] == [each.logprobs for each in expected]


def test_the_unused_tensors_of_layers_that_share_kv_are_skipped(sharing, tmp_path):
    def add_unused(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            pattern = f"model.language_model.layers.{{}}.self_attn.{name}.weight"
            tensors[pattern.format(3)] = tensors[pattern.format(0)].clone()

    edit_weights(save_family(tmp_path, "gemma4 with layer inputs and shared KV"), add_unused)
    scores = [prompt_scores(make_engine(each), random_prompt(50)) for each in (sharing, tmp_path)]
    assert scores[0].equal(scores[1])


@pytest.mark.slow
def test_32768_tokens_of_gemma_3_4b_hold_under_a_quarter_of_full_attentions_memory(tmp_path):
    """On its layers and window with tiny heads, which shrinks both sides alike."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 512, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    shape = SHAPES["gemma3-4B"].with_values(**sizes, **heads)
    (tmp_path / "config.json").write_text(json.dumps(shape.config))
    save_tokenizer(tmp_path, 512)
    engine = make_engine(tmp_path, random_weights=True, kv_cache_tokens=33_000, max_running=2)
    cache, pools = engine._loop._scheduler._cache, engine.runner.kv
    [windows] = cache._groups

    def held_bytes():
        used = {cache.pool.total + 1: cache.pool.used, windows.total + 1: windows.used}
        return sum(used[len(pool)] * pool[0].nbytes for pool in pools)

    steps = engine.stream([random_prompt(32_768 - 20)], greedy(21))
    most = max(held_bytes() for _ in steps)
    in_full = len(pools) * 32_768 // PAGE_TOKENS * pools[0][0].nbytes
    assert windows.total != cache.pool.total and 0.17 < most / in_full <= 0.25
