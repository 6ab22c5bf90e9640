"""Chats of several turns through the real SMG, as docs/operating/scaling.md sets it up."""

import random
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import urlopen

import openai
import pytest

from loadtest.scenarios import WORDS
from tests.server import Server, free_port, wait_for

pytestmark = pytest.mark.slow

CHATS, TURNS = 16, 4


@contextmanager
def router(policy, replicas):
    port = free_port()
    command = [sys.executable, "-m", "smg", "launch", "--policy", policy, "--log-level", "warn"]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]

    def has_every_replica():
        assert process.poll() is None
        try:
            with urlopen(f"http://127.0.0.1:{port}/workers") as response:
                return response.read().count(b'"is_healthy":true') == len(replicas)
        except OSError:
            return False

    with subprocess.Popen(command) as process:
        try:
            wait_for(has_every_replica)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        finally:
            process.kill()


def hit_rate(client, model, seed):
    """The share of prompt tokens that came from a cache. The chats take turns in a random order."""
    rng = random.Random(seed)
    chats = [[] for _ in range(CHATS)]
    cached = total = 0
    for messages in rng.sample(chats * TURNS, CHATS * TURNS):
        messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=48))})
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=4, temperature=0
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        cached += reply.usage.prompt_tokens_details.cached_tokens
        total += reply.usage.prompt_tokens
    return cached / total


def test_routing_by_prefix_hits_the_cache_more_than_round_robin(tiny_model):
    with Server("--model", tiny_model) as first, Server("--model", tiny_model) as second:
        replicas = first.ready(), second.ready()
        rates = {}
        for policy in ("round_robin", "cache_aware"):
            with router(policy, replicas) as client:
                rates[policy] = hit_rate(client, str(tiny_model), seed=policy)
            print(f"{policy}: {rates[policy]:.1%} of prompt tokens came from the cache")
    assert rates["cache_aware"] > rates["round_robin"] + 0.05
