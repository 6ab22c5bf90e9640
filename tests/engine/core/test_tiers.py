"""The tiers' ledgers, under runners that read every page, window and state back."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest

from pelton_engine.core.cache.tiers import ledgers, loads
from pelton_engine.core.copies import DISK, HOST
from pelton_engine.core.request import Request
from tests.engine.core.harness import (
    Harness,
    check_against_running_alone,
    check_random_mix,
    drafting,
    prompt,
    random_request,
)
from tests.engine.core.test_states import RecurrentHarness
from tests.engine.core.test_windows import WindowedHarness


def windowed(**options):
    return WindowedHarness(40, **options)


KINDS = pytest.mark.parametrize("kind", [Harness, windowed, RecurrentHarness])
TIERS = pytest.mark.parametrize("tiers", [{"host_units": 200}, {"disk": True}], ids=str)


def returning(rng, request_id, context):
    """It begins as one of a few others do, and they are too many for most pools."""
    request = random_request(rng, request_id, context)
    length = min(context - request.max_tokens, rng.randint(40, 130))
    prompt_ids = prompt(max(length, len(request.prompt_ids)), rng.randrange(6))
    return replace(request, prompt_ids=prompt_ids, cache_salt="")


def hits(harness):
    return {tier.name: tier.hit_tokens for tier in harness.loop.load.tiers}


def run_apart(harness, *prompts):
    """Returns the cached tokens of the last."""
    for each in prompts:
        request = Request(len(harness.ends), each, 5)
        [end] = harness.run(request)
        check_against_running_alone(harness, request, False)
    return end.cached_tokens


@KINDS
def test_in_any_mix_copies_of_any_pace_change_no_token_and_leak_nothing(kind, monkeypatch):
    monkeypatch.setattr(loads, "_WORTH_LOADING", 1)
    found = []
    for seed in range(12):
        rng = random.Random(seed)
        tiers = {"host_units": [0, 6, 100][seed % 3], "pace": rng.choice([0.2, 0.6, 1])}
        tiers |= {"disk": not tiers["host_units"] or rng.random() < 0.5, "damage": 0.05}
        drafts = drafting(on_device=0.8) if seed % 4 == 0 else {}
        sizes = {"pages": rng.choice([12, 24, 30]), "prefix_cache": True}
        options = {"tiers": tiers | {"seed": seed}, **sizes, **drafts}
        harness = check_random_mix(seed, returning, kind, **options)
        found.append(hits(harness))
    assert all(sum(each.get(name, 0) > 0 for each in found) >= 2 for name in ("host", "disk"))


@KINDS
@TIERS
def test_an_evicted_prompt_comes_back_from_a_lower_tier(kind, tiers):
    harness = kind(pages=24, slots=1, tiers=tiers)
    others = [prompt(360, seed) for seed in range(1, 4)]
    assert run_apart(harness, prompt(300), *others, prompt(330)) == 304 - 16
    assert sum(hits(harness).values()) == 288 and not hits(harness)["device"]


@pytest.mark.parametrize("reply", range(1, 9))
def test_a_snapshot_is_stored_whichever_step_its_request_ends_in(reply):
    """Its last state takes the key of an earlier one, whose copy may be under way."""
    harness = RecurrentHarness(pages=24, slots=1, tiers={"host_units": 400})
    harness.runner.copier.stuck.add(HOST)
    harness.run(Request(0, prompt(200), reply))
    harness.runner.copier.stuck.clear()
    harness.run()
    for pool in harness.loop._scheduler.tiers.in_memory[0]:
        pool.clear()
    assert run_apart(harness, prompt(230)) == 192


@KINDS
@TIERS
def test_a_preempted_request_comes_back_from_a_lower_tier(kind, tiers):
    harness = kind(pages=24, slots=1, tiers=tiers)
    harness.loop.add(first := Request(0, prompt(200), 100, priority=1))
    for _ in range(70):
        harness.step()
    harness.run(Request(1, prompt(370, 1), 10))
    check_against_running_alone(harness, first, False)
    assert harness.loop.load.preemptions == 1
    assert harness.ends[0].costs.prefilled_tokens < 200 + 90


@KINDS
def test_another_engine_finds_the_files_but_not_under_another_salt(kind):
    tiers = {"disk": True, "files": {}}
    run_apart(kind(tiers=tiers), prompt(300))
    [salted] = kind(tiers=tiers).run(Request(0, prompt(300), 5, cache_salt="other"))
    assert (salted.cached_tokens, run_apart(kind(tiers=tiers), prompt(300))) == (0, 288)


@TIERS
def test_completions_of_one_prompt_load_it_once(tiers):
    harness = Harness(pages=40, tiers=tiers)
    run_apart(harness, prompt(300), prompt(630, 1))
    ends = harness.run(*(Request(index, prompt(300), 2) for index in range(2, 7)))
    assert [end.cached_tokens for end in ends] == [288] * 5
    assert hits(harness)["device"] == 4 * 288


def test_a_host_tier_smaller_than_the_device_adds_to_what_is_kept():
    harness = Harness(pages=200, tiers={"host_units": 100})
    prompts = [prompt(160, seed) for seed in range(24)]
    run_apart(harness, *prompts)
    assert run_apart(harness, prompts[0]) == 144


def test_a_pool_with_room_to_spare_takes_no_host_memory():
    harness = Harness(pages=200, tiers={"host_units": 100})
    run_apart(harness, prompt(1000))
    assert not harness.runner.copier.tiers["host"]


@KINDS
@pytest.mark.parametrize("sticks_after", range(1, 5))
def test_a_disk_that_stops_answering_costs_one_wait_and_no_page(kind, sticks_after):
    tiers = {"disk": True, "files": {}}
    run_apart(kind(tiers=tiers), prompt(300))
    harness = kind(pages=20, tiers=tiers | {"pace": 0.7})
    harness.loop.add(request := Request(0, prompt(300), 5))
    for _ in range(sticks_after):
        harness.step()
    harness.runner.copier.stuck.add(DISK)
    with patch.object(ledgers.time, "monotonic", side_effect=range(10**9, 10**10)):
        harness.run()
    check_against_running_alone(harness, request, False)
    assert run_apart(harness, prompt(310, 1)) == 0  # with the clock as it was
    harness.runner.copier.stuck.clear()
    harness.runner.copier.pace = 1
    harness.step()
    assert run_apart(harness, prompt(300)) == 288


@KINDS
def test_clearing_the_cache_in_the_midst_of_a_load_leaves_nothing_behind(kind):
    harness = kind(pages=24, slots=1, tiers={"host_units": 200})
    run_apart(harness, prompt(300), *(prompt(360, seed) for seed in range(1, 4)))
    harness.runner.copier.pace = 0
    harness.loop.add(Request(9, prompt(300), 5))
    harness.step()
    assert harness.loop.load.used_pages
    harness.loop.cancel(9)
    harness.runner.copier.lanes.clear()
    harness.loop.clear_cache()
    assert not any(tier.stored_bytes for tier in harness.loop.load.tiers)
    harness.runner.copier.pace = 1
    assert run_apart(harness, prompt(300)) == 0
