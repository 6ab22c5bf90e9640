"""The windowed cache group, under a runner that reads every window back through its pages."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.cache.window import WindowSize, most_pages
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.request import Request
from tests.engine.core.harness import (
    Harness,
    check_against_running_alone,
    check_random_mix,
    drafting,
    prompt,
)
from tests.engine.fake_runner import FakeRunner, digest


class WindowedRunner(FakeRunner):
    """A window's pages hold a digest of each position's history, on which real keys depend."""

    def __init__(self, window, window_pages=None, **sizes):
        super().__init__(**sizes)
        capacity = self.capacity
        least = min(capacity.pages, most_pages(window, 2 * capacity.step_tokens))
        self.window, size = window, WindowSize(max(least, window_pages or 0), window)
        self.capacity = replace(capacity, groups=(size,))
        self.kept = [[None] * PAGE_TOKENS for _ in range(size.pages)]
        self.memories.append(self.kept)
        self.window_tables = {}
        self.group = None  # the scheduler's, if a test wants releases checked

    def launch(self, plan):
        for admission in plan.admissions:
            self.window_tables[admission.slot] = {}
        for slot, first, pages in plan.groups[0]:
            self.window_tables[slot].update(enumerate(pages, first))
        launched = super().launch(plan)
        places = [
            (span, position, digest(history[: position + 1]))
            for span in plan.spans
            for history in [self._read(span.slot, span.start + len(span.tokens))]
            for position in range(max(0, span.start + 1 - self.window), len(history))
        ]
        # As on a device, a step writes all its keys and then reads.
        for span, position, key in places:
            if position >= span.start:
                self._page(span.slot, position)[position % PAGE_TOKENS] = key
        for span, position, key in places:
            assert self._page(span.slot, position)[position % PAGE_TOKENS] == key
        return launched

    def _page(self, slot, position):
        page = self.window_tables[slot][position // PAGE_TOKENS]
        assert self.group.pool._holders[page], "a page was used after its release"
        return self.kept[page]


class WindowedHarness(Harness):
    def __init__(self, window, window_pages=None, **settings):
        self.make_runner = partial(WindowedRunner, window, window_pages)
        super().__init__(**settings)
        [self.group] = self.loop._scheduler._cache._groups
        self.runner.group, self.most_held = self.group, 0

    def audit(self):
        super().audit()
        group = self.group
        assert set(group._holdings) == set(self.loop._scheduler._running)
        held = Counter(page for each in group._holdings.values() for page in each.pages)
        self.audit_pool(1, held.elements())
        assert all(len(each.pages) <= each.set_aside for each in group._holdings.values())
        assert group._set_aside == sum(each.set_aside for each in group._holdings.values())
        assert group._set_aside + group.pool.loading <= group.total
        self.most_held = max(self.most_held, len(held))


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafting"])
def test_in_any_mix_no_page_is_read_after_its_release_and_all_come_back(drafts):
    def run(seed):
        rng = random.Random(seed)
        sizes = rng.choice([1, 2, 15, 16, 17, 40, 100]), rng.choice([0, 8, 16, 100])
        kind = partial(WindowedHarness, *sizes)
        return check_random_mix(seed, kind=kind, **drafting(0.8, on_device=0.8) if drafts else {})

    done = [run(seed) for seed in range(100 * drafts, 100 * drafts + 50)]
    assert all(each.group.pool.used == 0 for each in done)
    assert any(each.loop.load.preemptions for each in done)
    assert any(end.cached_tokens for each in done for end in each.ends.values())
    assert any(each.loop.load.accepted_draft_tokens for each in done) == drafts


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_long_sequence_holds_its_window_and_the_steps_in_flight(overlaps):
    harness = WindowedHarness(64, 200, pages=64, step_tokens=32, overlaps=overlaps)
    harness.run(request := Request(0, prompt(700), 200))
    check_against_running_alone(harness, request, False)
    assert harness.most_held <= pages_for(64 + 32) + 1


def test_a_full_window_pool_preempts_though_the_full_pages_have_room():
    harness = WindowedHarness(64, pages=64, step_tokens=16, shared_step_tokens=16)
    requests = [Request(index, prompt(5, index), 100) for index in range(3)]
    harness.run(*requests)
    assert harness.loop.load.preemptions
    for request in requests:
        check_against_running_alone(harness, request, False)


def test_a_hit_needs_only_the_pages_of_its_last_window():
    harness, text = WindowedHarness(32, pages=256, step_tokens=32), prompt(1000)
    assert harness.group.total == 7
    harness.run(Request(0, text, 1))
    longer, branch = Request(1, [*text, 1, 2, 3], 5), Request(2, [*text[:500], 1, 2, 3], 5)
    assert [harness.run(each)[0].cached_tokens for each in (longer, branch)] == [992, 0]
    again = replace(branch, id=3, prompt_ids=[*text[:500], 4])
    assert harness.run(again)[0].cached_tokens == 496
    for request in (longer, branch, again):
        check_against_running_alone(harness, request, False)
