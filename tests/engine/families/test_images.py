"""What must hold for every row of the table of towers."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from pelton_engine.engine import SamplingParams
from pelton_engine.model.vision.tower import Tower
from pelton_engine.parallel import leader
from pelton_engine.runtime import device as devices
from tests.engine.pictures import (
    Illustrated,
    answers,
    assert_image_scores_as_reference,
    assert_sees_as_reference,
    illustrated,
)
from tests.engine.reference import (
    make_engine,
    random_prompt,
)
from tests.engine.tiers.trips import hits, push_out, settle, tier_options
from tests.towers import TOWERS, save_tower

SAMPLED = SamplingParams(max_tokens=24, seed=3, temperature=1, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module", params=TOWERS)
def row(request, tmp_path_factory):
    return save_tower(tmp_path_factory.mktemp("tower"), request.param), TOWERS[request.param].sizes


def test_it_matches_transformers(row, device):
    folder, sizes = row
    assert_sees_as_reference(make_engine(folder, device), folder, illustrated(folder, sizes))


@pytest.mark.slow
def test_it_has_the_same_bits_under_any_strain(row, device):
    folder, sizes = row
    prompts = [
        illustrated(folder, sizes),
        illustrated(folder, sizes, seed=1),  # the same tokens
        illustrated(folder, sizes[::-1], texts=(0, 1, 1)),
        illustrated(folder, sizes, texts=(16, 2)),
        Illustrated(random_prompt(40), []),
    ]
    # The bias makes one repeat itself, so that it is drafted for.
    params = [replace(SAMPLED, logit_bias={7: 100})] + [SAMPLED] * 4

    def start(**options):
        return make_engine(folder, device, dtype="bfloat16", max_context=256, **options)

    apart = start(prefix_cache=False)
    alone = [answers(apart, [p], s)[0] for p, s in zip(prompts, params, strict=True)]
    assert answers(apart, prompts[:1], SAMPLED) != alone[1:2], "the pixels matter"
    text_only = start(language_model_only=True)
    assert answers(text_only, prompts[-1:], SAMPLED) == alone[-1:], "text is as without a tower"

    engine = start(speculate="ngram")
    assert answers(engine, prompts * 2, params * 2) == alone * 2, "crowded, and drafted for"
    assert answers(engine, prompts, params) == alone, "from the cache"
    assert engine.drafts[1]

    with patch.object(devices, "tower_budgets", lambda *_: (1, 1)):  # a layer a step
        tight = start(overlaps=True, step_tokens=19, kv_cache_tokens=256, prefix_cache=False)
    longer = [replace(each, max_tokens=100) for each in params]
    strained = [(t[:24], entries[:24]) for t, entries in answers(tight, prompts, longer)]
    assert strained == alone, "chunked and preempted"
    assert tight.preemptions


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_prompt_comes_back_from_a_tier_and_is_not_encoded_again(tmp_path, name, tier, device):
    folder = save_tower(tmp_path / "model", name)
    options = tier_options(tier, tmp_path / "kv")
    engine = make_engine(folder, device, kv_cache_tokens=512, max_running=2, **options)
    prompts = [illustrated(folder, TOWERS[name].sizes, seed, (3, 9, 40)) for seed in range(2)]
    expected = answers(engine, prompts[:1], SAMPLED)
    settle(engine)
    push_out(engine)
    with patch.object(Tower, "begin", side_effect=AssertionError("encoded again")):
        assert answers(engine, prompts[:1], SAMPLED) == expected
    assert hits(engine)[tier] >= prompts[0].images[-1].end
    assert answers(engine, prompts[1:], SAMPLED) != expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 whose images see themselves"])
def test_two_ranks_match_transformers_and_repeat_themselves(tmp_path, name, device, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")  # NCCL refuses a shared card
    folder = save_tower(tmp_path, name)
    engine = make_engine(folder, device, tensor_parallel=2, prefix_cache=False)
    prompts = [illustrated(folder, TOWERS[name].sizes, seed) for seed in range(2)]
    assert_image_scores_as_reference(engine, folder, prompts[0])
    alone = [answers(engine, [prompt], SAMPLED)[0] for prompt in prompts]
    assert answers(engine, prompts, SAMPLED) == alone
