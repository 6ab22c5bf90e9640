"""The scheduler with recurrent layers, whose fake state shows a position applied twice or not."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from pelton_engine.core.cache import state as states
from pelton_engine.core.cache.state import EMPTY, StatesSize
from pelton_engine.core.plan import PAGE_TOKENS, PENDING
from pelton_engine.core.request import Request, Sampling
from pelton_kernels.recurrence import RECENT_ROWS, save_room
from tests.engine.core.harness import Harness, check_random_mix, drafting, prompt
from tests.engine.fake_runner import FakeRunner, expected_tokens


class RecurrentRunner(FakeRunner):
    """A state is the tokens that were applied to it. It must agree with what the pages hold."""

    def __init__(self, snapshots=None, **capacity):
        super().__init__(**capacity)
        slots = self.capacity.slots
        total = slots + (snapshots or 1 + self.capacity.pages % 7)
        self.capacity = replace(self.capacity, groups=[StatesSize(total)])
        self.states = {EMPTY: []}
        self.memories.append(self.states)
        self.recent = [[None] * RECENT_ROWS for _ in range(slots)]

    def launch(self, plan):
        [(bases, sources, saves)] = plan.groups
        written = [state for _, _, state in saves]
        assert len(set(written)) == len(written) and saves == sorted(saves, key=lambda s: s[:2])
        assert len(saves) <= save_room(sum(len(s.tokens) for s in plan.spans), len(plan.spans))
        applied = []
        for index, (span, base, source) in enumerate(zip(plan.spans, bases, sources, strict=True)):
            assert all(state != source for other, _, state in saves if other != index)
            recent, state = self.recent[span.slot], self.states[source]
            assert len(state) == base <= span.start <= base + RECENT_ROWS
            state = state + [recent[p % RECENT_ROWS] for p in range(base, span.start)]
            for position, token in enumerate(self._with_drafts(span).tokens, span.start):
                state.append(max(0, self.last_tokens[span.slot]) if token == PENDING else token)
                recent[position % RECENT_ROWS] = state[-1]
            applied.append(state)
        for index, position, state in saves:
            assert position % PAGE_TOKENS == 0 and bases[index] <= position <= len(applied[index])
            self.states[state] = applied[index][:position]
        launched = super().launch(plan)
        for span, state in zip(plan.spans, applied, strict=True):
            assert state == self._read(span.slot, span.start + len(span.tokens))
        return launched


class RecurrentHarness(Harness):
    make_runner = RecurrentRunner

    def audit(self):
        super().audit()
        scheduler = self.loop._scheduler
        [group] = scheduler._cache._groups
        assert set(group._running) == set(scheduler._running)
        held = [running.own for running in group._running.values()]
        for step in group._uncommitted:
            held += [*step.sources, *(snapshot.state for snapshot in step.snapshots)]
        self.audit_pool(1, held)
        assert {sequence for sequence, _ in group._promises.values()} <= set(scheduler._running)


@pytest.mark.parametrize("drafts", [{}, {"on_host": 0.9}, {"on_device": 0.9}], ids=str)
def test_any_mix_applies_each_position_once_and_returns_every_state(drafts):
    with patch.multiple(states, _WAYPOINT_PAGES=2, _WORTH_WAITING_PAGES=1):
        harnesses = [
            check_random_mix(seed, kind=RecurrentHarness, **drafts and drafting(**drafts))
            for seed in range(60)
        ]
    assert any(harness.loop.load.preemptions for harness in harnesses)
    assert any(end.cached_tokens for harness in harnesses for end in harness.ends.values())
    if drafts:
        assert any(
            0 < h.loop.load.accepted_draft_tokens < h.loop.load.drafted_tokens for h in harnesses
        )


@pytest.mark.slow
@pytest.mark.parametrize("drops_thinking", [False, True])
def test_a_turn_computes_little_that_an_earlier_turn_computed(drops_thinking):
    harness, history = (
        RecurrentHarness(pages=1024, slots=2, snapshots=3, step_tokens=512),
        prompt(300),
    )
    opening, computed = [60, 61, 62, 60], []
    for turn in range(20):
        history += prompt(21 + turn, turn)
        asked = history + opening
        [end] = harness.run(Request(turn, asked, 290))
        pairs = enumerate(zip(asked, computed, strict=False))
        common = next((index for index, (a, b) in pairs if a != b), len(computed))
        assert common - end.cached_tokens < 2 * PAGE_TOKENS
        computed = asked + harness.tokens[turn]
        history = history + harness.tokens[turn][200:] if drops_thinking else computed[:]


def agents(shared, count=12):
    return [Request(i, prompt(shared) + prompt(64, i + 1), 3) for i in range(count)]


@pytest.mark.parametrize("shared", [160, 1000, 2048])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(shared):
    harness = RecurrentHarness(pages=512, snapshots=3, step_tokens=4096, shared_step_tokens=512)
    ends = harness.run(*agents(shared))
    assert {end.cached_tokens for end in ends[1:]} == {shared - shared % PAGE_TOKENS}


@pytest.mark.parametrize(("shared", "waypoint"), [(1000, 0), (2048, 2048), (2500, 2048)])
def test_after_a_prompt_only_one_of_those_that_part_from_it_goes_back_to_a_waypoint(
    shared, waypoint
):
    harness, (first, *others) = (
        RecurrentHarness(pages=512, snapshots=4, step_tokens=4096),
        agents(shared),
    )
    harness.run(first)
    cached = [end.cached_tokens for end in harness.run(*others)]
    assert cached == [waypoint] + [shared - shared % PAGE_TOKENS] * 10


def test_completions_of_one_prompt_compute_it_once():
    requests = [Request(index, prompt(161), 8, Sampling(seed=index)) for index in range(5)]
    ends = RecurrentHarness(snapshots=2).run(*requests)
    assert [end.cached_tokens for end in ends] == [0, 160, 160, 160, 160]


def test_a_preempted_sequence_goes_on_from_its_own_state():
    harness = RecurrentHarness(slots=1, snapshots=4)
    harness.loop.add(Request(0, prompt(10), 200, priority=1))
    for _ in range(100):
        harness.step()
    harness.run(Request(1, prompt(5, 1), 2))
    assert harness.loop.load.preemptions == 1
    assert harness.computed_tokens() <= 209 + 6 + PAGE_TOKENS + 1


def test_the_waypoints_of_a_long_prompt_evict_each_other_before_a_conversation():
    harness = RecurrentHarness(pages=1024, slots=1, snapshots=5, step_tokens=512)
    harness.run(Request(0, prompt(100), 1))
    harness.run(Request(1, prompt(10_000, 1), 1))
    assert harness.run(Request(2, prompt(120), 1))[0].cached_tokens == 96


def test_no_state_of_an_abandoned_step_is_found_again():
    harness = RecurrentHarness(step_tokens=32)
    harness.run(Request(0, prompt(100), 1))
    harness.loop.add(Request(1, prompt(70) + prompt(30, 1), 1))
    harness.step()
    interrupted = patch.object(harness.runner, "launch", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        harness.step()
    harness.loop.abandon()
    harness.run(again := Request(2, prompt(70), 4))
    assert harness.tokens[2] == expected_tokens(again)
