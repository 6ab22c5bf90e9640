"""The cause that is given for a cache miss, against a record of every earlier request."""

import random

import pytest

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.request import Request
from tests.engine.core.harness import Harness, prompt


def run(harness, tokens, salt=""):
    """Returns the miss, the cached tokens, and the prompt with its reply."""
    request = Request(len(harness.ends), tokens, 3, cache_salt=salt)
    [end] = harness.run(request)
    return end.costs.miss, end.cached_tokens, tokens + harness.tokens[request.id]


def common(first, second):
    pairs = zip(first, second, strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def edited(tokens, at):
    return [*tokens[:at], (tokens[at] + 1) % 60, *tokens[at + 1 :]]


@pytest.mark.parametrize("at", [1, 15, 16, 17, 63, 69])
def test_an_edit_is_found_to_the_token(at):
    harness, tokens = Harness(), prompt(70)
    assert run(harness, tokens)[0] == ("new", 0)
    assert run(harness, tokens)[0] is None
    assert run(harness, edited(tokens, at))[0] == ("changed", at)


def test_a_next_turn_is_no_miss_unless_it_rewrites_the_reply():
    harness = Harness()
    *_, history = run(harness, prompt(70))
    miss, _, history = run(harness, history + prompt(40, 1))
    assert miss is None
    assert run(harness, edited(history, 114) + prompt(9))[0] == ("changed", 114)


@pytest.mark.parametrize("seed", range(8))
def test_evicted_is_said_exactly_when_the_salt_has_had_more_of_the_prefix(seed):
    rng, harness, earlier, causes = (
        random.Random(seed),
        Harness(pages=16),
        {"a": [], "b": []},
        set(),
    )
    for _ in range(60):
        salt = rng.choice("ab")
        source = rng.choice([prompt(50), *earlier["a"][-4:], *earlier["b"][-4:]])
        tokens = source[: rng.choice([20, 90, 150])] + prompt(rng.choice([0, 30]), rng.random())
        miss, cached, whole = run(harness, tokens, salt)
        shared = max((common(tokens[:-1], e[:-1]) for e in earlier[salt]), default=0)
        assert (miss == ("evicted", cached)) == (shared - cached >= PAGE_TOKENS)
        if miss and miss.cause == "changed":
            assert any(common(tokens, each) == miss.token for each in earlier[salt])
        earlier[salt].append(whole)
        causes.add(miss and miss.cause)
    assert {"evicted", "changed", "new"} <= causes


def test_one_salt_learns_nothing_of_anothers_prompts():
    secret = prompt(70)
    for guess in (secret, edited(secret, 3), edited(secret, 40)):
        harness = Harness()
        run(harness, secret, "theirs")
        assert run(harness, guess, "mine")[:2] == (("new", 0), 0)


def test_the_record_stays_bounded():
    harness = Harness(pages=80, step_tokens=2000)
    log = harness.loop._scheduler._cache._misses
    log._size = 100
    for seed in range(30):
        run(harness, prompt(320, seed))
    assert len(log._recent) + len(log._older) < 250
