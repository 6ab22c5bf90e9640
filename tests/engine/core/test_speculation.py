from dataclasses import replace

import pytest

from pelton_engine.core.plan import PENDING
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.speculative.acceptance import SyntheticAcceptance
from pelton_engine.core.speculative.host import CopyingDrafter
from pelton_engine.core.speculative.ngram import SEARCHED_TOKENS, Copier
from pelton_engine.core.speculative.policy import FixedPolicy, MeasuredPolicy
from pelton_engine.core.speculative.speculator import Speculation
from pelton_engine.loop import Loop
from tests.engine.core.harness import Harness, Oracle, check_random_mix, drafting, prompt
from tests.engine.fake_runner import expected_tokens

ROOMY = {"pages": 2000, "slots": 64, "step_tokens": 512, "shared_step_tokens": 512}


def span_lengths(harness):
    return [[len(span.tokens) for span in plan.spans] for plan in harness.runner.plans]


@pytest.mark.parametrize(
    "drafts",
    [{"on_host": 0.8}, {"on_device": 0.8, "count": 3}, {"on_host": 0.7, "on_device": 0.7}],
    ids=str,
)
def test_drafts_change_no_output_under_any_mix_of_preemptions_and_cancels(drafts):
    loads = [check_random_mix(seed, **drafting(**drafts)).loop.load for seed in range(80)]
    assert any(load.preemptions and load.drafted_tokens for load in loads)
    assert any(0 < load.accepted_draft_tokens < load.drafted_tokens for load in loads)


@pytest.mark.parametrize("overlaps", [False, True])
def test_right_drafts_are_as_long_as_max_tokens_allows_and_their_pages_are_cached(overlaps):
    harness = Harness(**drafting(on_device=1, count=7), overlaps=overlaps)
    harness.run(Request(0, prompt(20), 29))
    assert span_lengths(harness) == [[20], [8], [8], [8], [4]]
    assert all(set(plan.spans[0].tokens[1:]) == {PENDING} for plan in harness.runner.plans[1:])
    assert harness.loop.load.accepted_draft_tokens == harness.loop.load.drafted_tokens == 24
    [end] = harness.run(Request(1, prompt(20) + harness.tokens[0], 1))
    assert end.cached_tokens == 32


def test_the_next_step_is_launched_before_a_drafted_one_is_reported():
    harness = Harness(**drafting(on_device=1, count=3))
    harness.loop.add(Request(0, prompt(20), 100))
    for steps in range(1, 10):
        harness.step()
        assert len(harness.runner.plans) == steps


def test_a_likelier_copy_replaces_the_devices_drafts():
    harness = Harness(**drafting(on_host=1, on_device=0, count=3))
    harness.run(Request(0, prompt(20), 41))
    assert harness.loop.load.accepted_draft_tokens == 30


def test_synthetic_acceptance_keeps_so_many_tokens_a_step_of_wrong_drafts():
    speculation = Speculation(Oracle(1), FixedPolicy(7), SyntheticAcceptance(2.5))
    harness = Harness(speculation=speculation, accuracy=0)
    harness.run(Request(0, prompt(20), 501))
    assert span_lengths(harness)[1:-5] == [[8]] * (len(harness.runner.plans) - 6)
    assert 500 / (len(harness.runner.plans) - 1) == pytest.approx(2.5, rel=0.03)


class Timed(Harness):
    """Its clock charges for a step, its rows and the drafter's passes."""

    copier = None

    def __init__(self, row_cost, pass_cost=0.05, on_host=0.0, **options):
        super().__init__(**ROOMY, **options)
        self.costs, self.now = (row_cost, pass_cost), 0.0
        policy = MeasuredPolicy(self.runner.capacity, lambda: self.now)
        self.loop = Loop(self, self.runner.grammars, True, Speculation(Oracle(on_host), policy))

    @property
    def capacity(self):
        return self.runner.capacity

    def launch(self, plan):
        launched, (row_cost, pass_cost) = self.runner.launch(plan), self.costs
        wait, plans = launched.wait, self.runner.plans
        drafted_for = plans[-2] if self.capacity.overlaps and len(plans) > 1 else plan

        def charged():
            self.now += 1 + row_cost * sum(len(span.tokens) for span in plan.spans)
            self.now += pass_cost * drafted_for.proposals.drafts
            return wait()

        launched.wait = charged
        return launched

    def speed_up(self, requests, tokens=400):
        self.run(*(Request(index, prompt(2, index), tokens) for index in range(requests)))
        return tokens * (1 + self.costs[0] * requests) / self.now


def best_speed_up(requests, accuracy, row_cost, pass_cost):
    def with_drafts(count):
        cost = 1 + row_cost * requests * (1 + count) + pass_cost * count
        return sum(accuracy**depth for depth in range(count + 1)) / cost

    return max(map(with_drafts, range(16))) / with_drafts(0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("requests", "accuracy", "row_cost", "pass_cost"),
    [(1, 0.9, 0.01, 0.05), (1, 0.6, 0.01, 0.3), (8, 0.8, 0.01, 0.05), (8, 0.7, 0.1, 0.05)],
)
def test_the_count_of_drafts_comes_near_the_best_for_costs_that_were_not_foreseen(
    requests, accuracy, row_cost, pass_cost, overlaps
):
    harness = Timed(row_cost, pass_cost, accuracy=accuracy, overlaps=overlaps)
    best = best_speed_up(requests, accuracy, row_cost, pass_cost)
    assert harness.speed_up(requests, 1000) > 0.85 * best


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {"row_cost": 0.01, "pass_cost": 0.2, "accuracy": 0},
        {"row_cost": 0.01, "on_host": 0.01},
        {"row_cost": 2, "on_host": 0.5},
    ],
    ids=["useless drafter", "unlikely copies", "dear rows"],
)
def test_drafts_that_do_not_pay_are_given_up(case, overlaps):
    assert Timed(**case, overlaps=overlaps).speed_up(4, 2000) > 0.97


def test_steps_keep_overlapping_when_no_draft_is_worth_the_wait():
    harness = Timed(0.01, on_host=0.01)
    harness.run(Request(0, prompt(5), 20))
    assert {plan.spans[0].tokens for plan in harness.runner.plans[1:]} == {(PENDING,)}


def test_a_prediction_is_copied_from_its_start_and_found_again_after_an_edit():
    request = Request(0, prompt(20), 60)
    tokens = expected_tokens(request)
    speculation = Speculation(CopyingDrafter(lambda *_: []), FixedPolicy(7))
    harness = Harness(speculation=speculation, overlaps=False)
    harness.run(replace(request, predicted_ids=[*tokens[:25], 1, 2, 3, 4, *tokens[30:]]))
    assert harness.tokens[0] == tokens
    assert span_lengths(harness)[1][0] > 1 and harness.loop.load.accepted_draft_tokens > 35


def copied(tokens, length=4):
    copier = Copier(Sequence(Request(0, tokens, 10)))
    return copier.draft()[:length] if copier.chances() else None


def test_ngrams_continue_the_longest_match_and_nothing_without_one():
    assert copied([1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 1, 2, 3]) == [4, 5, 6, 7]
    assert copied([5, 6, 5, 6], length=5) == [5, 6, 5, 6, 5]
    assert copied([1, 2, 3]) is None
    assert copied([1 << 8, 0, 7, 1]) is None, "its bytes lie across the first two tokens"


@pytest.mark.parametrize("place", [3, 2047, SEARCHED_TOKENS - 10])
def test_ngrams_are_found_far_back(place):
    tokens = list(range(SEARCHED_TOKENS))
    assert copied(tokens + tokens[place : place + 3]) == tokens[place + 3 : place + 7]


def test_ngram_chances_follow_how_often_copying_has_been_right():
    def chance_after(outputs):
        sequence = Sequence(Request(0, range(100), 1000))
        copier = Copier(sequence)
        for token in outputs:
            sequence.tokens.append(token)
            copier.catch_up(sequence)
        return copier.chances()[0]

    assert chance_after(range(60)) > 0.95
    assert chance_after(range(90, 0, -2)) < 0.05


def test_every_sequence_gets_its_turn_to_copy_and_then_keeps_it():
    sequences = [Sequence(Request(index, [1, 2, 3, 4, 1, 2, 3], 10)) for index in range(20)]
    drafter = CopyingDrafter(lambda *_: [])
    assert [len(drafter.drafts(sequences)) for _ in range(4)] == [8, 16, 20, 20]
