"""Runs a loop against the fake runner, and checks it against requests run alone."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from pelton_engine.core.output import FinishReason
from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.core.request import Request, Sampling
from pelton_engine.core.speculative.host import Draft
from pelton_engine.core.speculative.policy import FixedPolicy
from pelton_engine.core.speculative.speculator import Speculation
from pelton_engine.loop import Loop
from tests.engine.core.fake_copier import add_tiers
from tests.engine.fake_runner import (
    POISON,
    FakeRunner,
    as_seen,
    expected_tokens,
    score,
    wrong_sometimes,
)


class Oracle:
    """A drafter on the host that knows the fake model, and errs as often as it admits to."""

    def __init__(self, accuracy):
        self.accuracy = accuracy

    def drafts(self, sequences):
        chances = [self.accuracy ** (1 + depth) for depth in range(MAX_DRAFTS)]
        return {sequence: Draft(self._tokens(sequence), chances) for sequence in sequences}

    def _tokens(self, sequence):
        seed = sequence.request.sampling.seed
        return wrong_sometimes(sequence.tokens, seed, MAX_DRAFTS, self.accuracy)


def drafting(on_host=0.0, on_device=None, count=MAX_DRAFTS):
    """A harness's options for always drafting so many, with these accuracies."""
    return {"speculation": Speculation(Oracle(on_host), FixedPolicy(count)), "accuracy": on_device}


class Harness:
    """Collects what a loop reports, and audits the page ledger after every step."""

    make_runner = FakeRunner

    def __init__(self, prefix_cache=True, speculation=None, tiers=None, **capacity):
        self.runner = self.make_runner(**capacity)
        if tiers and prefix_cache:
            add_tiers(self.runner, **tiers)
        self.loop = Loop(self.runner, self.runner.grammars, prefix_cache, speculation)
        self.tokens, self.logprobs, self.scores = (defaultdict(list) for _ in range(3))
        self.ends, self.searches = {}, {}

    def step(self):
        for output in self.loop.step():
            assert output.request_id not in self.ends, "an output came after the end"
            self.tokens[output.request_id] += output.token_ids
            self.logprobs[output.request_id] += output.logprobs
            self.scores[output.request_id] += output.prompt_logprobs
            if output.end:
                self.ends[output.request_id] = output.end
        self.audit()

    def run(self, *requests):
        for request in requests:
            self.loop.add(request)
        for _ in range(20_000):
            is_copying = self.loop._scheduler.tiers.is_copying and not self.runner.copier.stuck
            if self.loop.idle and not is_copying:
                assert self.loop.load.running == self.loop.load.used_pages == 0
                return [self.ends[request.id] for request in requests]
            self.step()
        pytest.fail("the loop never became idle")

    def audit(self):
        scheduler = self.loop._scheduler
        self.audit_pool(0, [page for sequence in scheduler._running for page in sequence.pages])
        assert set(scheduler._cache._scores._scoring) <= set(scheduler._running)
        assert set(scheduler._cache._prefixes._claims.values()) <= set(scheduler._running)
        queue = scheduler._waiting
        everyone = [*queue.line, *queue._parked_in, *scheduler._running]
        assert Counter(everyone) == Counter(scheduler._unfinished.values())

    def audit_pool(self, kind, held):
        tiers = self.loop._scheduler.tiers
        pool, *on_host = (pools[kind] for pools in tiers.in_memory)
        started = [each for ledger in tiers._ledgers for each in ledger._started.values()]
        self.searches.update((id(each), each) for each in tiers.loads._searches.values())
        loading = [unit for each in self.searches.values() if each.held for unit in each.held[kind]]
        held = Counter([*held, *loading])
        assert pool.loading == len(loading)
        assert pool._holders == [held[unit] for unit in range(pool.total)]
        assert sorted([*held, *pool._free, *pool._wanted, *pool._spare]) == list(range(pool.total))
        assert started or not any(each.used for each in on_host)

    def computed_tokens(self):
        return sum(len(span.tokens) for plan in self.runner.plans for span in plan.spans)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def random_request(rng, request_id, context):
    length = rng.randint(1, min(context - 1, rng.choice([4, 40, 120])))
    shared = rng.randint(0, length) if rng.random() < 0.5 else length
    prompt_ids = prompt(shared, rng.randrange(3)) + prompt(length - shared, rng.random())
    if rng.random() < 0.05:
        prompt_ids[rng.randrange(length)] = POISON
    max_tokens = rng.randint(0, min(context - length, rng.choice([2, 60])))
    resumed = rng.randint(0, max_tokens) if rng.random() < 0.15 else 0
    return Request(
        id=request_id,
        prompt_ids=prompt_ids,
        max_tokens=max_tokens,
        sampling=Sampling(
            seed=rng.randrange(3),
            logprobs=rng.choice([None, None, 0]),
            prompt_logprobs=rng.choice([None, None, None, 0, 0, 2]),
        ),
        end_ids=frozenset(rng.sample(range(POISON), rng.choice([0, 2]))),
        cache_salt=rng.choice(["", "", "tenant"]),
        output_ids=prompt(resumed, rng.random()),
        priority=rng.choice([0, 0, 0, -1, 3]),
    )


def check_against_running_alone(harness, request, was_cancelled):
    end, tokens = harness.ends[request.id], harness.tokens[request.id]
    prompt_ids, outputs = request.prompt_ids, [*request.output_ids, *tokens]
    expected = expected_tokens(request)
    count = request.sampling.prompt_logprobs
    scored = range(1, len(prompt_ids)) if count is not None and not request.output_ids else ()
    scores = [score(as_seen(request, prompt_ids[:i]), prompt_ids[i], count) for i in scored]
    assert (end.prompt_tokens, end.completion_tokens) == (len(prompt_ids), len(outputs))
    if end.reason in (FinishReason.CANCELLED, FinishReason.ERROR):
        assert was_cancelled if end.reason == FinishReason.CANCELLED else POISON in prompt_ids
        expected, scores = expected[: len(tokens)], scores[: len(harness.scores[request.id])]
    elif outputs and outputs[-1] in request.end_ids:
        assert end.reason == FinishReason.STOP
    else:
        assert (end.reason, len(outputs)) == (FinishReason.LENGTH, request.max_tokens)
    assert tokens == expected
    assert harness.scores[request.id] == scores
    if request.sampling.logprobs is not None:
        history = as_seen(request, [*prompt_ids, *outputs])
        new = range(len(history) - len(tokens), len(history))
        assert harness.logprobs[request.id] == [score(history[:i], history[i]) for i in new]


def check_random_mix(seed, make_request=random_request, kind=Harness, **options):
    """Random requests, cancels, late masks and sizes. Returns the harness once all have ended."""
    rng = random.Random(seed)
    step_tokens = rng.choice([1, 5, 16, 50, 400])
    drawn = {
        "prefix_cache": rng.random() < 0.8,
        "pages": rng.choice([1, 3, 6, 12, 24, 80]),
        "slots": rng.choice([1, 4, 16]),
        "step_tokens": step_tokens,
        "shared_step_tokens": rng.randint(1, step_tokens),
        "overlaps": rng.random() < 0.7,
        "token_depth": rng.choice([None, 20]),
    }
    harness = kind(**drawn | options)
    late_share = rng.choice([0, 0.1, 0.6])
    harness.runner.is_late = lambda request: request.id % 2 and rng.random() < late_share
    context = harness.runner.capacity.max_context
    requests = [make_request(rng, 0, context)]
    for index in range(1, 30):
        last = requests[-1]
        sibling = replace(last, id=index, sampling=replace(last.sampling, seed=index))
        requests.append(sibling if rng.random() < 0.25 else make_request(rng, index, context))
    cancelled = set()
    for request in requests:
        harness.loop.add(request)
        for _ in range(rng.choice([0, 0, 1, 8])):
            harness.step()
            if rng.random() < 0.1:
                cancelled.add(victim := rng.randint(max(0, request.id - 8), request.id))
                harness.loop.cancel(victim)
    harness.run()
    for request in requests:
        check_against_running_alone(harness, request, request.id in cancelled)
    load, costs = harness.loop.load, [end.costs for end in harness.ends.values()]
    assert load.preemptions == sum((len(each.preemption_times) + 1) // 2 for each in costs)
    for name in ("prefilled_tokens", "drafted_tokens", "accepted_draft_tokens"):
        assert getattr(load, name) == sum(getattr(each, name) for each in costs)
    return harness
