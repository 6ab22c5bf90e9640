"""`pelton serve` with tiers, as an operator sees them."""

import pytest

from tests.calls import complete
from tests.engine.reference import random_prompt
from tests.server import Server, metric, wait_for

pytestmark = pytest.mark.slow


def reply(server, seed, **fields):
    prompt = random_prompt(330, seed, vocab_size=250)
    body = complete(server, prompt=prompt, seed=1, max_tokens=8, logprobs=2, **fields).json
    return body["choices"][0], body["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_cached_prompts_outlive_an_eviction_a_kill_and_sigterm(tiny_folder, tmp_path):
    flags = ["--model", tiny_folder, "--device", "cpu", "--workers", 1, "--kv-cache-tokens", 512]
    flags += ["--kv-offloading-size", 0.25, "--kv-disk", tmp_path, "--kv-disk-gb", 0.5]
    with Server(*flags).ready() as server:
        assert "KV host   up to 0.25 GiB\n  KV disk   up to 0.5 GiB" in server.output

        def stored(tier):
            return metric(server.url, "pelton_kv_tier_stored_bytes", tier=tier)

        first, _ = reply(server, 0)
        wait_for(lambda: stored("disk") > stored("device"))
        reply(server, 1), reply(server, 2)
        assert reply(server, 0) == (first, 320)
        assert metric(server.url, "pelton_kv_tier_hit_tokens_total", tier="host") == 320
        assert metric(server.url, "pelton_kv_tier_evicted_bytes_total", tier="device")

        server.listeners(server.ports[2])[0].kill()
        wait_for(lambda: "restarting it" in server.output and complete(server).status == 200)
        assert reply(server, 0) == (first, 320)
        assert metric(server.url, "pelton_kv_tier_hit_tokens_total", tier="disk") == 320
        assert reply(server, 0, cache_salt="other") == (first, 0)
        last, _ = reply(server, 3)
        server.process.terminate()
        assert server.wait() == 0
    with Server(*flags).ready() as server:
        assert reply(server, 3) == (last, 320)
