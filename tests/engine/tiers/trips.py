"""Sends a prompt's cache down to a tier, for an engine whose pool has 512 tokens."""

from itertools import count

from tests.engine.reference import greedy, random_prompt

PROMPT = random_prompt(230)
_seeds = count(1)


def tier_options(tier, folder):
    return {"kv_host_gb": 0.25} if tier == "host" else {"kv_disk": str(folder), "kv_host_gb": 0}


def settle(engine):
    while engine._loop._scheduler.tiers.is_copying:
        engine._loop.step()


def answer(engine, prompt=PROMPT, adapter="", **params):
    """The bits of its reply, and its cached tokens."""
    [completion] = engine.generate([prompt], greedy(6, logprobs=3, **params), adapter)
    settle(engine)
    return (completion.token_ids, completion.logprobs), completion.end.cached_tokens


def push_out(engine):
    """Of every pool on the device."""
    for length in (100, 100, 100, 100, 500):
        answer(engine, random_prompt(length, next(_seeds)))


def hits(engine):
    return {tier.name: tier.hit_tokens for tier in engine._loop.load.tiers}
