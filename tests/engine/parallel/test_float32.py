"""Several ranks over gloo give what one rank gives."""

import pytest
import torch
from tokenizers import Tokenizer

from pelton_common.checkpoint import find_checkpoint
from pelton_engine.engine import SamplingParams
from pelton_engine.runtime.forward import Forward
from tests.checkpoints import save_checkpoint
from tests.engine.reference import (
    assert_same_bits_alone_and_together,
    greedy,
    make_engine,
    random_prompt,
)
from tests.server import SMOLLM

pytestmark = pytest.mark.slow

# Neither the MLP nor the vocabulary divides evenly, and with 4 ranks the last has none of the MLP.
UNEVEN = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 300,
    "vocab_size": 451,
}
TIGHT = {"kv_cache_tokens": 7 * 16, "step_tokens": 40, "graphs": False}


@pytest.fixture
def logits(monkeypatch):
    """Every row of logits that this process computes."""
    rows, project = [], Forward.project

    def record(forward, stream):
        projected = project(forward, stream)
        rows.append(projected.clone())
        return projected

    monkeypatch.setattr(Forward, "project", record)
    return rows


def assert_same_under_pressure(folder, ranks, prompts, logits, **options):
    """The batch is chunked, shares a prefix, and outgrows the pool."""
    params = [greedy(20)] * (len(prompts) - 1) + [greedy(4, prompt_logprobs=0)]
    results = []
    for size in (1, ranks):
        engine = make_engine(folder, tensor_parallel=size, **TIGHT, **options)
        completions = engine.generate(prompts, params)
        assert engine.preemptions and any(c.end.cached_tokens for c in completions)
        results.append(([c.token_ids for c in completions], torch.cat(logits)))
        logits.clear()
    (alone, expected), (split, found) = results
    assert split == alone
    error = (found - expected).abs().max()
    print(f"{ranks} ranks: logits differ by at most {error:.1e}")
    assert error <= 1e-4
    return engine


@pytest.mark.parametrize(
    ("ranks", "architecture", "tied", "overlaps"),
    [(2, "qwen3", True, False), (4, "qwen2", False, True)],
)
def test_ranks_match_one_on_a_random_checkpoint(
    tmp_path, logits, ranks, architecture, tied, overlaps
):
    save_checkpoint(tmp_path, architecture, tie_word_embeddings=tied, **UNEVEN)
    shared = random_prompt(35, vocab_size=451)
    prompts = [[*shared, 0], [*shared, 450], [127, 128, 255, 256], random_prompt(45, 1, 451)]
    engine = assert_same_under_pressure(tmp_path, ranks, prompts, logits, overlaps=overlaps)
    assert_same_bits_alone_and_together(engine, 451)


def test_three_ranks_match_one_on_a_real_model(logits):
    folder = find_checkpoint(SMOLLM, ["tokenizer.json"], weights=True)
    story = (
        "The mill stood where the river narrows, and its wheel had turned for two hundred years "
        "before anyone thought to ask how much of the water's strength was lost."
    )
    texts = [f"{story} The miller", f"{story} In winter", "def fibonacci(n):", story.upper()[:90]]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_under_pressure(folder, 3, [tokenizer.encode(text).ids for text in texts], logits)


def test_sampling_steering_and_drafts_give_what_one_rank_gives(tmp_path):
    save_checkpoint(tmp_path, **UNEVEN)
    params = [
        SamplingParams(max_tokens=30, seed=1, top_p=0.9, logprobs=3, ignore_eos=True),
        SamplingParams(max_tokens=30, seed=2, regex="[a-f]{5}-[0-9]{10}"),
        greedy(30, repetition_penalty=1.5, frequency_penalty=1.0),
        greedy(30, logit_bias={449: 12.0}),
        greedy(30),
    ]
    prompts = [random_prompt(9, seed, 451) for seed in range(len(params))]
    alone = make_engine(tmp_path).generate(prompts, params)
    # With overlap a plan lacks the latest samples, so the follower has to get them from the leader.
    engine = make_engine(tmp_path, overlaps=True, tensor_parallel=2, speculate="ngram")
    split = engine.generate(prompts, params)
    assert [c.token_ids for c in split] == [c.token_ids for c in alone]
    for found, expected in zip(split[0].logprobs, alone[0].logprobs, strict=True):
        assert found.top_token_ids == expected.top_token_ids
        assert found.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-4)
    assert engine.drafts[0] > 0
