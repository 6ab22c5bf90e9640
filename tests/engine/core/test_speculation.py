import random
from dataclasses import replace
from itertools import islice, repeat

import pytest

from pelton_engine.core.plan import PENDING
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.ngram import NgramDrafter
from pelton_engine.core.speculative.speculator import MAX_DRAFT_TOKENS
from tests.engine.core.harness import Harness, check_random_mix, prompt
from tests.engine.fake_runner import POISON, expected_tokens, next_token


class Oracle:
    """Knows the fake model's tokens, and errs as often as it admits to."""

    cost = 0.0

    def __init__(self, accuracy):
        self.accuracy = accuracy
        self.rng = random.Random(0)

    def chances(self, sequence):
        return repeat(self.accuracy)

    def draft(self, lengths):
        return {sequence: self._guess(sequence, length) for sequence, length in lengths.items()}

    def _guess(self, sequence, length):
        history = list(sequence.tokens)
        for _ in range(length):
            right = max(0, next_token(history, sequence.request.sampling.seed))
            is_right = self.rng.random() < self.accuracy
            history.append(right if is_right else self.rng.randint(0, POISON))
        return history[-length:]


def span_lengths(harness):
    return [[len(span.tokens) for span in plan.spans] for plan in harness.runner.plans]


def test_drafts_change_no_output_under_any_mix_of_preemptions_and_cancels():
    loads = [check_random_mix(seed, Oracle(accuracy=0.8)).loop.load for seed in range(80)]
    assert any(load.preemptions and load.drafted_tokens for load in loads)
    assert any(0 < load.accepted_draft_tokens < load.drafted_tokens for load in loads)


def test_right_drafts_are_as_long_as_max_tokens_allows_and_their_pages_are_cached():
    harness = Harness(drafter=Oracle(accuracy=1), overlaps=False)
    harness.run(Request(0, prompt(20), 29))
    assert span_lengths(harness) == [[20], [8], [8], [8], [4]]
    assert harness.loop.load.accepted_draft_tokens == harness.loop.load.drafted_tokens == 24
    [end] = harness.run(Request(1, prompt(20) + harness.tokens[0], 1))
    assert end.cached_tokens == 32


def test_drafts_shorten_as_their_chances_fall_and_as_the_load_grows():
    def longest_draft(accuracy, requests):
        sizes = {"pages": 200, "slots": 32, "step_tokens": 512, "shared_step_tokens": 512}
        harness = Harness(drafter=Oracle(accuracy), overlaps=False, **sizes)
        harness.run(*(Request(index, prompt(2, index), 30) for index in range(requests)))
        return max(span_lengths(harness)[1]) - 1

    assert MAX_DRAFT_TOKENS == longest_draft(0.9, 1) > longest_draft(0.5, 1) > 0
    assert longest_draft(0.5, 1) > longest_draft(0.5, 12) > longest_draft(0.5, 20) == 0
    assert longest_draft(0.02, 1) == 0 < longest_draft(0.9, 24)


@pytest.mark.parametrize("drafter", [NgramDrafter(), Oracle(accuracy=0)])
def test_a_prediction_is_copied_from_its_start_and_found_again_after_an_edit(drafter):
    request = Request(0, prompt(20), 60)
    tokens = expected_tokens(request)
    harness = Harness(drafter=drafter, overlaps=False)
    harness.run(replace(request, predicted_ids=[*tokens[:25], 1, 2, 3, 4, *tokens[30:]]))
    assert harness.tokens[0] == tokens
    assert span_lengths(harness)[1][0] > 1 and harness.loop.load.accepted_draft_tokens > 35


def test_steps_keep_overlapping_when_no_draft_is_worth_the_wait():
    harness = Harness(drafter=Oracle(0.2))
    harness.run(Request(0, prompt(5), 20))
    assert {plan.spans[0].tokens for plan in harness.runner.plans[1:]} == {(PENDING,)}


def copied(tokens, length=4):
    sequence, drafter = Sequence(Request(0, tokens, 10)), NgramDrafter()
    for _ in range(1 + len(tokens) // 2048):  # a long prompt is indexed over several steps
        chances = list(islice(drafter.chances(sequence), length))
    return drafter.draft({sequence: length})[sequence] if chances else None


def test_ngrams_continue_the_longest_match_and_nothing_without_one():
    assert copied([1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 1, 2, 3]) == [4, 5, 6, 7]
    assert copied([5, 6, 5, 6], length=5) == [5, 6, 5, 6, 5]
    assert copied([1, 2, 3]) is None


@pytest.mark.parametrize("place", [0, 2046, 2047, 2048, 4990])
def test_ngrams_are_found_anywhere_in_a_long_prompt(place):
    tokens = list(range(5000))
    assert copied(tokens + tokens[place : place + 3]) == tokens[place + 3 : place + 7]


def test_ngram_chances_follow_how_often_copying_has_been_right():
    def chance_after(outputs):
        sequence, drafter = Sequence(Request(0, range(100), 1000)), NgramDrafter()
        for token in outputs:
            sequence.tokens.append(token)
            chance = next(drafter.chances(sequence), None)
        return chance

    assert chance_after(range(60)) > 0.95
    assert chance_after(range(90, 0, -2)) < 0.05
