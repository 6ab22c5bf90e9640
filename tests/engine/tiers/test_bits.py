"""Pages, windows, snapshots and a drafter's KV have their bits after a trip through each tier."""

import pytest
import torch

from pelton_engine.parallel import leader
from tests.engine.drafters.rows import FAVOURITES, save_pair
from tests.engine.reference import greedy, make_engine, random_prompt
from tests.engine.tiers.trips import PROMPT, answer, hits, push_out, settle, tier_options
from tests.families import FAMILIES, save_family

QUICK = ("llama", "mistral", "qwen3_5")
TIERS = pytest.mark.parametrize("tier", ["host", "disk"])
SMALL = {"kv_cache_tokens": 512, "max_running": 2, "step_tokens": 128}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FAMILIES],
)
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param)


def check_trip(engine, tier, expected, **params):
    answer(engine, PROMPT[:200], **params)
    push_out(engine)
    found, cached = answer(engine, PROMPT, **params)
    assert found == expected
    assert cached == hits(engine)[tier] >= 192


def test_a_prefix_that_comes_back_gives_the_bits_of_one_that_is_computed(folder, device, tmp_path):
    expected, _ = answer(make_engine(folder, device, **SMALL))
    for tier in ("host", "disk"):
        engine = make_engine(folder, device, **SMALL, **tier_options(tier, tmp_path))
        check_trip(engine, tier, expected)


@TIERS
@pytest.mark.parametrize("name", ["mtp", pytest.param("dflash", marks=pytest.mark.slow)])
def test_a_drafter_drafts_the_same_from_kv_that_comes_back(name, device, tier, tmp_path):
    target, drafter = save_pair(tmp_path, name)
    options = SMALL | tier_options(tier, tmp_path / "kv") | {"speculate": str(drafter or "mtp")}
    engine = make_engine(target, device, **options)

    def drafted_kv():
        """The drafter's is the last layer."""
        pages = engine._loop._scheduler._cache.pool
        return {key: engine.runner.kv[-1][page].clone() for key, page in pages._page_of.items()}

    expected, _ = answer(make_engine(target, device, **SMALL), logit_bias=FAVOURITES)
    answer(engine, PROMPT[:200], logit_bias=FAVOURITES)
    before = drafted_kv()
    check_trip(engine, tier, expected, logit_bias=FAVOURITES)
    same = [torch.equal(before[key], page) for key, page in drafted_kv().items() if key in before]
    assert len(same) >= 12 and all(same)


@pytest.mark.parametrize("name", QUICK)
def test_crowded_sessions_give_the_bits_of_each_alone(name, device, tmp_path):
    """Nothing waits for a copy here, so some are overtaken by evictions."""
    folder, options = save_family(tmp_path, name), tier_options("disk", tmp_path / "kv")
    options |= {"kv_host_gb": 0.008, "kv_cache_tokens": 768, "step_tokens": 96, "overlaps": True}
    engine = make_engine(folder, device, **options)
    alone = make_engine(folder, device, prefix_cache=False)
    prompts, params = [random_prompt(100 + 9 * i, i) for i in range(12)], greedy(20, logprobs=1)
    for turn in range(3):
        replies = engine.generate(prompts, params)
        expected = alone.generate(prompts, params)
        assert [each.logprobs for each in replies] == [each.logprobs for each in expected]
        prompts = [p + r.token_ids + [turn + 3] for p, r in zip(prompts, replies, strict=True)]
        settle(engine)
    assert hits(engine)["host"] + hits(engine)["disk"] > 1000
    assert not any(pool.used for tier in engine._loop._scheduler.tiers.in_memory for pool in tier)


@pytest.mark.slow
@TIERS
def test_two_ranks_each_keep_their_share(device, tier, tmp_path, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")
    folder, options = save_family(tmp_path, "qwen3_5"), tier_options(tier, tmp_path / "kv")
    engine = make_engine(folder, device, tensor_parallel=2, **SMALL, **options)
    expected, _ = answer(make_engine(folder, device, tensor_parallel=2, **SMALL))
    check_trip(engine, tier, expected)
    if tier == "disk":  # a page that one rank has lost is lost to both
        push_out(engine)
        for path in sorted((tmp_path / "kv").iterdir())[::2]:
            path.write_bytes(path.read_bytes()[::-1])
        assert answer(engine)[0] == expected
