import gc
import tracemalloc
from collections import Counter
from unittest.mock import patch

import pytest

from pelton_engine.core import scheduler
from pelton_engine.core.cache import misses
from pelton_engine.core.cache import prefix as prefix_cache
from pelton_engine.core.plan import PAGE_TOKENS, PENDING
from pelton_engine.core.request import Request, Sampling
from pelton_engine.loop import Loop
from tests.engine.core.harness import Harness, check_against_running_alone, check_random_mix, prompt
from tests.engine.fake_runner import FakeRunner, expected_tokens


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_any_mix_of_starts_and_cancels_ends_each_request_once_as_if_it_ran_alone(first_seed):
    harnesses = [check_random_mix(seed) for seed in range(first_seed, first_seed + 20)]
    assert any(harness.loop.load.preemptions for harness in harnesses)
    assert any(end.cached_tokens for harness in harnesses for end in harness.ends.values())


def test_a_cancel_at_any_step_returns_every_page_and_spares_the_others():
    requests = [Request(index, prompt(20, index), 40) for index in range(3)]
    for victim in range(3):
        for steps in range(0, 100):
            harness = Harness(pages=6, step_tokens=16, shared_step_tokens=16)
            for request in requests:
                harness.loop.add(request)
            for _ in range(steps):
                harness.step()
            harness.loop.cancel(victim)
            harness.run()
            for request in requests:
                check_against_running_alone(harness, request, request.id == victim)


def test_preemption_changes_neither_tokens_nor_usage():
    requests = [Request(index, prompt(20, index), 40) for index in range(3)]
    small, large = Harness(pages=6), Harness(pages=60)
    assert small.run(*requests) == large.run(*requests)
    assert small.tokens == large.tokens
    assert small.loop.load.preemptions > 0 == large.loop.load.preemptions


def test_the_next_step_is_planned_before_the_last_is_read_but_not_past_max_tokens():
    harness = Harness()
    harness.run(Request(0, [1, 2, 3], max_tokens=3))
    spans = [(span.start, list(span.tokens)) for p in harness.runner.plans for span in p.spans]
    assert spans == [(0, [1, 2, 3]), (3, [PENDING]), (4, [PENDING])]


@pytest.mark.parametrize(("overlaps", "extra_steps"), [(True, 2), (False, 1)])
def test_a_late_mask_costs_its_own_request_a_step_or_two_and_others_nothing(overlaps, extra_steps):
    harness, lateness = Harness(overlaps=overlaps), iter([False, False, True])
    harness.runner.is_late = lambda request: request.id == 0 and next(lateness, False)
    requests = [Request(index, prompt(14, index), 8) for index in range(2)]
    harness.run(*requests)
    steps = Counter(span.slot for plan in harness.runner.plans for span in plan.spans)
    assert steps == {0: 8 + extra_steps, 1: 8}
    assert all(harness.tokens[request.id] == expected_tokens(request) for request in requests)


def test_prompts_take_the_smaller_budget_only_while_another_sequence_decodes():
    harness = Harness(step_tokens=64, shared_step_tokens=16)
    harness.run(Request(0, prompt(70), 4), Request(1, prompt(200, 1), 1))
    sizes = [[len(span.tokens) for span in plan.spans] for plan in harness.runner.plans]
    assert sizes == [[64], [6, 58], [1, 15], [1, 15], [1, 15], [64], [33]]


def test_a_large_request_is_not_starved_by_a_flow_of_small_ones():
    harness = Harness(pages=8)
    for index in range(60):
        harness.loop.add(Request(index, prompt(120 if index == 5 else 4, index), 8))
        harness.step()
    assert 5 in harness.ends


@pytest.mark.parametrize("long_ones", [1, 6])
@pytest.mark.parametrize("cached", [0, 800])
def test_a_prompt_with_little_to_compute_passes_long_ones(long_ones, cached):
    harness, history = Harness(pages=1024), prompt(cached + 1, 99)
    harness.run(Request(100, history, 1))
    for index in range(long_ones):
        harness.loop.add(Request(index, prompt(700, index), 1))
    harness.step()
    harness.loop.add(short := Request(50, [*history, 1, 2, 3], 1))
    harness.step()
    harness.step()
    assert list(harness.ends) == [100, 50] and harness.tokens[50] == expected_tokens(short)


def test_a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones():
    harness = Harness(pages=256, slots=32, step_tokens=64)
    harness.loop.add(Request(0, prompt(640), 1))
    for step in range(640 // 32 + 1):
        for index in range(8):
            harness.loop.add(Request(1 + step * 8 + index, prompt(10, index), 1))
        harness.step()
    assert 0 in harness.ends and len(harness.ends) > 40


def test_chunks_shorten_deep_in_a_prompt_but_never_below_a_page():
    harness = Harness(pages=64, step_tokens=96, token_depth=100)
    harness.run(request := Request(0, prompt(800), 1))
    sizes = [len(plan.spans[0].tokens) for plan in harness.runner.plans]
    assert sizes[:5] == [96, 96, 48, 32, 32] and set(sizes[-9:-1]) == {PAGE_TOKENS}
    assert harness.tokens[0] == expected_tokens(request)


def test_prompts_of_one_length_are_finished_in_turn_and_not_all_at_the_end():
    harness = Harness(pages=256)
    harness.run(*(Request(index, prompt(128, index), 1) for index in range(3)))
    slots = [[span.slot for span in plan.spans] for plan in harness.runner.plans]
    assert list(harness.ends) == [0, 1, 2] and all(len(each) == 1 for each in slots)


def test_the_queue_is_served_by_priority_and_then_by_arrival():
    harness = Harness(slots=1)
    harness.run(*(Request(i, prompt(5, i), 3, priority=p) for i, p in enumerate([0, 5, -2, 0, -2])))
    assert list(harness.ends) == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("capacity", [{"slots": 2}, {"pages": 12}])
@pytest.mark.parametrize(("priority", "first"), [(-1, 2), (1, 0)])
def test_only_a_more_urgent_request_takes_the_room_of_the_least_urgent(capacity, priority, first):
    harness = Harness(**capacity)
    requests = [Request(0, prompt(65), 14, priority=1), Request(1, prompt(65, 1), 14)]
    for request in requests:
        harness.loop.add(request)
        for _ in range(3):
            harness.step()
    harness.run(late := Request(2, prompt(50, 2), 2, priority=priority))
    assert next(iter(harness.ends)) == first
    assert harness.loop.load.preemptions == (priority < 0)
    assert all(harness.tokens[each.id] == expected_tokens(each) for each in [*requests, late])


def test_when_pages_run_out_the_least_urgent_yields_though_it_is_the_oldest():
    harness = Harness(pages=6)
    harness.loop.add(Request(0, prompt(20), 40, priority=1))
    harness.step()
    harness.run(Request(1, prompt(20, 1), 40))
    assert list(harness.ends) == [1, 0] and harness.loop.load.preemptions


def test_an_urgent_request_does_not_wait_for_a_prefix_that_a_lesser_one_is_computing():
    harness = Harness(pages=256)
    harness.loop.add(Request(0, prompt(200), 1, priority=9))
    harness.step()
    harness.run(Request(1, prompt(1500, 1), 1), Request(2, prompt(200), 1, priority=-1))
    assert list(harness.ends) == [2, 1, 0]


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("own_tokens", [0, 20])
def test_requests_hash_the_prefix_that_they_share_once(is_cached, own_tokens):
    harness, pages, count = Harness(pages=256, slots=32), 100, 16
    prefix = prompt(pages * PAGE_TOKENS + 1)
    if is_cached:
        harness.run(Request(99, prefix, 1))
    requests = [Request(index, prefix + prompt(own_tokens, index + 1), 2) for index in range(count)]
    with patch.object(prefix_cache, "sha256", wraps=prefix_cache.sha256) as hashes:
        ends = harness.run(*requests)
    assert pages <= hashes.call_count <= pages + 5 * count
    assert {end.cached_tokens for end in ends[1:]} == {pages * PAGE_TOKENS}
    assert all(harness.tokens[request.id] == expected_tokens(request) for request in requests)


def test_a_step_shares_a_bounded_number_of_cached_pages():
    harness = Harness(pages=256, slots=32)
    with patch.object(scheduler, "_HITS_PER_STEP", 100):
        harness.run(*(Request(index, prompt(50 * PAGE_TOKENS + 1), 2) for index in range(32)))
    assert max(len(plan.admissions) for plan in harness.runner.plans) == 2


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (31, 16), (32, 16), (33, 32)])
def test_a_repeated_prompt_reuses_its_full_pages_but_computes_its_last_token(length, cached):
    harness = Harness()
    ends = [harness.run(Request(index, prompt(length), 2))[0] for index in range(3)]
    assert [end.cached_tokens for end in ends] == [0, cached, cached]
    assert harness.computed_tokens() == 3 * (length + 1) - 2 * cached


def test_a_later_turn_reuses_the_pages_of_generated_tokens():
    harness = Harness()
    harness.run(Request(0, prompt(10), 40))
    [end] = harness.run(Request(1, prompt(10) + harness.tokens[0] + [5], 1))
    assert end.cached_tokens == 48


@pytest.mark.parametrize(
    ("first_page", "salt"),
    [
        (list(reversed(range(16))), ""),
        ([256, *range(1, 16)], ""),
        ([65536, *range(1, 16)], ""),
        (list(range(16)), "tenant"),
    ],
)
def test_pages_are_not_shared_after_a_different_page_or_salt(first_page, salt):
    harness, rest = Harness(), [9] * 33
    harness.run(Request(0, [*range(16), *rest], 1))
    [end] = harness.run(Request(1, first_page + rest, 1, cache_salt=salt))
    assert end.cached_tokens == 0


def test_nothing_is_reused_with_the_cache_off_or_to_score_what_has_not_been():
    scoring = Sampling(prompt_logprobs=0)
    for harness, sampling in [(Harness(prefix_cache=False), Sampling()), (Harness(), scoring)]:
        harness.run(Request(0, prompt(50), 1))
        assert harness.run(Request(1, prompt(50), 1, sampling))[0].cached_tokens == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    harness = Harness(pages=7)
    for request_id, seed in enumerate([0, 1, 0, 2]):
        harness.run(Request(request_id, prompt(33, seed), 1))
    harness.run(Request(4, prompt(17, 3), 1))
    assert harness.run(Request(5, prompt(33, 0), 1))[0].cached_tokens == 32
    assert harness.run(Request(6, prompt(33, 1), 1))[0].cached_tokens == 16


def test_completions_that_arrive_together_compute_and_hold_their_prompt_once():
    harness = Harness(pages=16, step_tokens=400, shared_step_tokens=48)
    requests = [Request(index, prompt(161), 8, Sampling(seed=index)) for index in range(5)]
    stranger = Request(9, prompt(5, 1), 1)
    ends = harness.run(*requests, stranger)
    assert [end.cached_tokens for end in ends[:5]] == [0, 160, 160, 160, 160]
    assert harness.loop.load.preemptions == 0
    assert len(harness.runner.plans[0].spans) == 2, "the stranger need not wait with them"
    assert all(harness.tokens[request.id] == expected_tokens(request) for request in requests)


def test_requests_that_wait_for_a_prefix_are_not_matched_again_until_it_is_there():
    harness = Harness(pages=128, step_tokens=32)
    requests = [Request(index, prompt(640) + prompt(3, index + 1), 2) for index in range(200)]
    early = Request(200, prompt(64) + prompt(3, 999), 2)
    cache = harness.loop._scheduler._cache
    with patch.object(cache, "match", wraps=cache.match) as match:
        harness.run(*requests, early)
    assert max(Counter(call.args[0] for call in match.call_args_list).values()) <= 4
    assert next(iter(harness.ends)) == early.id, "it waits only for its own part of the prefix"
    assert {harness.ends[each.id].cached_tokens for each in requests[1:]} == {640}


def test_a_completion_takes_over_the_prompt_when_the_one_it_waits_for_is_cancelled():
    harness = Harness(step_tokens=32)
    follower = Request(1, prompt(96), 4)
    harness.loop.add(Request(0, prompt(96), 4))
    harness.loop.add(follower)
    harness.step()
    harness.step()
    harness.loop.cancel(0)
    harness.run()
    assert harness.ends[1].cached_tokens == 2 * PAGE_TOKENS
    assert harness.tokens[1] == expected_tokens(follower)


def test_memory_stays_flat_over_many_requests(monkeypatch):
    monkeypatch.setattr(misses, "_MOST_PAGES", 8)  # so that its record is full from the start
    runner = FakeRunner(pages=32, slots=16, step_tokens=512, shared_step_tokens=512)
    loop, ids = Loop(runner, runner.grammars), iter(range(10**6))

    def serve(count):
        for _ in range(count // 10):
            for _ in range(10):
                loop.add(Request(request_id := next(ids), [request_id + 100] * 17, 2))
            loop.cancel(request_id)
            while not loop.idle:
                loop.step()
        runner.plans.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = serve(200), serve(1500)
    finally:
        tracemalloc.stop()
    assert after - before < 8 * 1500, "less than a pointer per request"
