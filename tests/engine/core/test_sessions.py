"""Eviction and admission under sessions, beside simple caches of whole sessions."""

import random
from dataclasses import replace

import pytest

from benchmarks.replay import MODELS, Turn, replay
from pelton_engine.core.request import Request
from tests.engine.core.harness import Harness, prompt

POOL, SYSTEM, OWN, MORE = 16_384, 256, 1024, 32


def play(model, order, system=SYSTEM):
    """One turn at a time. Returns the share of returns that found their last prompt."""
    texts, turns, known = {}, [], []
    for session in order:
        known.append(len(texts.get(session, ())))
        texts.setdefault(session, prompt(system) + prompt(OWN, session + 1))
        texts[session] = texts[session] + prompt(MORE, random.Random(len(turns)).random())
        turns.append(Turn(0, texts[session], 2))
    cached = replay([turns], MODELS[model](POOL)).cached
    returns = [(found, earlier) for found, earlier in zip(cached, known, strict=True) if earlier]
    return sum(found > earlier - 32 for found, earlier in returns) / len(returns)


def share_of_hits(order, evict):
    """Of a cache of whole sessions, from which `evict(resident, future)` picks one to go."""
    sizes, resident, hits = {}, [], 0
    for at, session in enumerate(order):
        sizes[session] = sizes.get(session, OWN) + MORE
        if session in resident:
            hits += 1
            resident.remove(session)
        while SYSTEM + sum(sizes[each] + 16 for each in [*resident, session]) > POOL:
            resident.remove(evict(resident, order[at + 1 :]))
        resident.append(session)
    return hits / (len(order) - len(sizes))


def furthest(resident, future):
    return max(resident, key=[*future, *resident].index)


def oldest(resident, future):
    return resident[0]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("load", [0.8, 1.6, 3])
def test_sessions_that_take_turns_keep_most_of_the_hits_that_foresight_would(model, load):
    order = list(range(int(load * POOL / (OWN + 6 * MORE)))) * 6
    assert play(model, order) >= 0.75 * share_of_hits(order, furthest) > 0.1


@pytest.mark.parametrize("model", MODELS)
def test_sessions_that_have_ended_give_way_to_new_ones(model):
    first, second = list(range(24)) * 4, list(range(30, 40)) * 8
    turns, wanted = len(first + second) - 34, 0.9 * (len(second) - 10)
    assert play(model, first + second) * turns > play(model, first) * (len(first) - 24) + wanted


@pytest.mark.parametrize("seed", range(3))
def test_with_pauses_of_very_different_lengths_the_least_recently_used_goes(seed):
    rng, times = random.Random(seed), []
    for session in range(40):
        now = rng.uniform(0, 200)
        times += [(now := now + rng.lognormvariate(2, 1.5), session) for _ in range(6)]
    order = [session for _, session in sorted(times)]
    assert play("dense", order) >= share_of_hits(order, oldest)


def test_a_resident_session_passes_those_that_wait_for_room_but_only_so_many():
    harness = Harness(pages=40, slots=4)
    harness.run(Request(0, prompt(200), 1))
    harness.loop.add(Request(1, prompt(100, 1), 200))
    strangers = [Request(index, prompt(540, index), 1) for index in range(2, 40)]
    for request in strangers[:3]:
        harness.loop.add(request)
    harness.step()
    harness.loop.add(resident := Request(50, prompt(230), 1))
    for _ in range(5):
        harness.step()
    assert harness.ends[50].cached_tokens == 192
    for request in strangers[3:]:
        harness.loop.add(request)
    harness.run(replace(resident, id=51))
    assert list(harness.ends).index(2) < list(harness.ends).index(51) < list(harness.ends).index(39)
