"""Scoring a prompt whose prefix was scored before."""

from unittest.mock import patch

import pytest

from pelton_engine.core.request import Request, Sampling
from tests.engine.core.harness import Harness, check_against_running_alone, prompt


def scoring(request_id, prompt_ids, alternatives=1, max_tokens=1, **more):
    sampling = Sampling(prompt_logprobs=alternatives)
    return Request(request_id, prompt_ids, max_tokens, sampling, **more)


def cached_tokens(harness, *requests):
    ends = harness.run(*requests)
    for request in requests:
        check_against_running_alone(harness, request, was_cancelled=False)
    return [end.cached_tokens for end in ends]


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("generated_before", [False, True])
@pytest.mark.parametrize(("context", "cached"), [(95, 80), (96, 80), (97, 96), (100, 96)])
def test_endings_that_arrive_together_score_their_context_once(
    context, cached, generated_before, max_tokens
):
    harness = Harness(step_tokens=40)
    if generated_before:
        harness.run(Request(99, prompt(context), 1))
    endings = [scoring(i, prompt(context) + [i] * 5, max_tokens=max_tokens) for i in range(6)]
    assert cached_tokens(harness, *endings) == [0] + [cached] * 5


@pytest.mark.parametrize(("length", "cached"), [(1, 0), (2, 0), (17, 0), (18, 16), (49, 32)])
def test_a_repeated_prompt_still_scores_a_row(length, cached):
    harness = Harness()
    requests = [scoring(index, prompt(length), max_tokens=0) for index in range(2)]
    assert [cached_tokens(harness, each) for each in requests] == [[0], [cached]]


def test_scores_serve_those_who_want_no_more_alternatives_than_they_have():
    harness = Harness()
    requests = [scoring(i, prompt(50), count) for i, count in enumerate([2, 0, 2, 3, 1, 3])]
    assert [cached_tokens(harness, each)[0] for each in requests] == [0, 48, 48, 0, 48, 48]


def test_prompts_that_part_at_a_pages_end_do_not_displace_each_other():
    harness = Harness()
    requests = [scoring(i, prompt(32) + [i % 2] * 40) for i in range(4)]
    assert [cached_tokens(harness, each)[0] for each in requests] == [0, 16, 64, 64]


def test_scores_go_with_their_salt_and_with_their_evicted_page():
    harness = Harness(pages=4)
    cached_tokens(harness, scoring(0, prompt(50)))
    assert cached_tokens(harness, scoring(1, prompt(50), cache_salt="other")) == [0]
    harness.run(Request(2, prompt(50, 1), 1))
    assert cached_tokens(harness, scoring(3, prompt(50, 1))) == [0]


def test_the_scores_of_evicted_pages_are_not_hoarded():
    harness = Harness(pages=4)
    cached_tokens(harness, *(scoring(index, prompt(50, index)) for index in range(20)))
    assert len(harness.loop._scheduler._cache._scores._scored) <= 9


def test_an_ending_goes_on_when_the_one_that_it_waits_for_is_cancelled():
    harness = Harness(step_tokens=32)
    harness.run(Request(9, prompt(200), 1))
    for request in (requests := [scoring(index, prompt(200)) for index in range(2)]):
        harness.loop.add(request)
    for _ in range(3):
        harness.step()
    harness.loop.cancel(0)
    harness.run()
    check_against_running_alone(harness, requests[1], was_cancelled=False)
    assert harness.ends[1].cached_tokens == 64


def test_a_step_reports_a_bounded_number_of_cached_scores():
    harness = Harness(pages=600, slots=16, step_tokens=512, shared_step_tokens=512)
    with patch("pelton_engine.core.scheduler._HITS_PER_STEP", 32_768):
        cached_tokens(harness, *(scoring(index, prompt(4100), 0) for index in range(8)))
    assert max(len(plan.admissions) for plan in harness.runner.plans) == 2
