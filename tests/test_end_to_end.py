"""Both services together, on a tiny random model and on a real one."""

import asyncio
import json
import math
import subprocess
from collections import Counter

import grpc
import jsonschema
import pytest
import torch
from tokenizers import Tokenizer

import pelton
from pelton_common.checkpoint import find_checkpoint
from tests.calls import chat, complete, fetch, is_serving, joined, refusal, send
from tests.checkpoints import load_reference
from tests.server import PELTON, SMOLLM, TIMEOUT, Server, metric, wait_for
from tests.vocabularies import CLOCK, LLAMA_TEMPLATE, WEATHER


@pytest.fixture(scope="module")
def client(tiny_server):
    with tiny_server.client() as client:
        yield client


def test_greedy_text_is_that_of_transformers(client, tiny_folder):
    tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    prompt = tokenizer.encode("one two").ids
    model = load_reference(tiny_folder)
    spare_rows = list(range(tokenizer.get_vocab_size(), model.config.vocab_size))
    reference = model.generate(
        torch.tensor([prompt]), max_new_tokens=40, do_sample=False, suppress_tokens=spare_rows
    )[0, len(prompt) :]
    whole = joined(client.generate("one two", max_tokens=40, temperature=0))
    assert (whole.token_ids, whole.text) == (reference.tolist(), tokenizer.decode(whole.token_ids))


@pytest.mark.parametrize("max_tokens", [2, 0])
def test_echoed_log_probabilities_are_those_of_transformers(tiny_server, tiny_folder, max_tokens):
    ids = [5, 60, 7, 80, 9]
    body = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    scores = complete(tiny_server, ids, **body).json["choices"][0]["logprobs"]["token_logprobs"]
    reference = load_reference(tiny_folder)
    for _ in range(max_tokens):
        ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
    table = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [table[position, id].item() for position, id in enumerate(ids[1:])]
    assert scores[0] is None and scores[1:] == pytest.approx(expected, abs=1e-4)


def test_each_of_n_completions_is_its_seed_run_alone_and_shares_the_prompt(client):
    options = {"max_tokens": 8, "temperature": 1, "ignore_eos": True}
    pieces = list(client.generate([11] * 70, n=3, seed=40, **options))
    together = [joined(piece for piece in pieces if piece.index == i) for i in range(3)]
    alone = [joined(client.generate([11] * 70, seed=c.end.seed, **options)) for c in together]
    assert [c.token_ids for c in together] == [c.token_ids for c in alone]
    assert len({tuple(completion.token_ids) for completion in alone}) == 3
    assert [completion.end.usage.cached_tokens for completion in together] == [0, 64, 64]


def test_a_salt_keeps_cached_prefixes_apart(client):
    def cached(salt):
        return joined(client.generate([12] * 40, max_tokens=1, cache_salt=salt)).end.usage

    assert [cached(salt).cached_tokens for salt in ("a", "b", "a")] == [0, 0, 32]


@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1])
def test_a_seed_repeats_over_http(tiny_server, seed):
    body = {"temperature": 1, "max_tokens": 8, "logprobs": 0}
    first, again, other = (
        complete(tiny_server, seed=s, **body).json["choices"] for s in (seed, seed, seed + 1)
    )
    assert first == again != other


def test_bad_requests_are_refused_on_both_protocols_and_disturb_no_stream(tiny_server, client):
    steady = {"max_tokens": 300, "temperature": 0, "ignore_eos": True}
    expected = joined(client.generate("hi", **steady))
    running = client.generate("hi", **steady)
    first = next(running)
    for prompt, options, named in [
        ([3, 512], {}, ["512"]),
        ([], {}, ["0 tokens"]),
        ([3], {"stop_token_ids": [600], "min_tokens": 2}, ["stop_token_ids", "600"]),
        ([3], {"logit_bias": {512: 100}}, ["logit_bias", "512"]),
        ([3], {"top_p": 1.01}, ["top_p", "1.01"]),
        ([3], {"temperature": math.nan}, ["temperature"]),
        ([3], {"logit_bias": {5: math.inf}}, ["logit_bias"]),
        ([3], {"logprobs": 21}, ["logprobs", "21", "20"]),
        ([3] * 1020, {"max_tokens": 5}, ["1020", "5", "1024"]),
        ("word " * 600_000, {}, ["too long", "1024"]),
    ]:
        over_http = complete(tiny_server, prompt, stream=True, **options).refusal
        for message in (refusal(client.generate(prompt, **options)), over_http):
            assert all(word in message for word in named), message
    assert joined([first, *running]).token_ids == expected.token_ids
    assert joined(client.generate("", max_tokens=1)).end.usage.prompt_tokens == 1
    assert len(joined(client.generate([3] * 1020, ignore_eos=True)).token_ids) == 4


def test_a_bad_schema_is_refused_on_both_protocols(tiny_server, client):
    for schema in ({"type": "colour"}, {"$ref": "#/nope"}, {"type": "string", "pattern": "(["}):
        assert "json_schema" in refusal(client.generate("hi", json_schema=schema))
        assert "json_schema" in chat(tiny_server, stream=True, guided_json=schema).refusal


def check_forced_calls(client):
    """A random model has no idea of tools, so only the grammar can make its calls right."""
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/leaf"}}}
    node |= {"$defs": {"leaf": {"const": "é"}}, "required": ["next"], "additionalProperties": False}
    tools = [WEATHER, CLOCK, {"name": "walk", "parameters": node}]
    schemas = {tool["name"]: tool.get("parameters", {"const": {}}) for tool in tools}
    for seed, choice in enumerate([*schemas, *["required"] * 4]):
        options = {"tools": tools, "tool_choice": choice, "temperature": 1, "seed": seed}
        whole = joined(client.chat("hi", logit_bias={2: 20}, **options))
        assert whole.tool_calls and not whole.text
        for call in whole.tool_calls:
            assert choice in (call.name, "required")
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])


@pytest.mark.parametrize("form", ["hermes", pytest.param("llama", marks=pytest.mark.slow)])
def test_forced_tool_calls_fit_their_schemas(tiny_server, tiny_folder, tmp_path, form):
    if form == "hermes":
        with tiny_server.client() as client:
            return check_forced_calls(client)
    (tmp_path / "template").write_text(LLAMA_TEMPLATE)
    flags = ["--model", tiny_folder, "--chat-template", tmp_path / "template"]
    flags += ["--engine", tiny_server.engine_address]
    with Server(*flags, command="tokenizer").ready() as server, server.client() as client:
        check_forced_calls(client)


def test_hanging_up_gives_back_every_page(tiny_server, client):
    options = {"max_tokens": 500, "ignore_eos": True, "n": 64}
    before = metric(tiny_server.url, "pelton_requests_total", outcome="cancelled")
    pieces = client.generate("hi", **options)
    next(pieces)
    bodies = [{"prompt": "hi", "stream": stream, **options} for stream in (False, True)]
    connections = [send(tiny_server, "/v1/completions", body) for body in bodies]
    wait_for(lambda: metric(tiny_server.url, "pelton_requests_running") > 128)
    for caller in (pieces, *connections):
        caller.close()
    wait_for(lambda: metric(tiny_server.url, "pelton_kv_cache_usage_ratio") == 0)
    assert metric(tiny_server.url, "pelton_requests_total", outcome="cancelled") == before + 3


@pytest.mark.slow
def test_four_thousand_calls_at_once_are_each_answered_or_refused(tiny_folder):
    async def call(client, blocker):
        try:
            pieces = client.generate("hi", max_tokens=4, ignore_eos=True, timeout=3 * TIMEOUT)
            return len(joined([piece async for piece in pieces]).token_ids)
        except pelton.Error as error:
            blocker.close()
            return error.code

    async def burst(address, blocker):
        async with pelton.AsyncClient(address) as client:
            return Counter(await asyncio.gather(*(call(client, blocker) for _ in range(4000))))

    flags = ["--model", tiny_folder, "--device", "cpu", "--max-running", 8, "--max-waiting", 100]
    with Server(*flags).ready() as server:
        with pelton.Client(server.address) as client:
            # The engine may keep up with the burst, so its slots are held until the first refusal.
            blocker = client.generate("hi", n=64, max_tokens=1000, ignore_eos=True)
            next(blocker)
            outcomes = asyncio.run(burst(server.address, blocker))
        assert outcomes.keys() == {4, grpc.StatusCode.RESOURCE_EXHAUSTED}, outcomes
        assert complete(server, ["hi"] * 200).status == 200  # a call that finds room is taken whole
        with pelton.Client(server.address) as client:
            queued = client.generate("hi", n=128, max_tokens=1000, ignore_eos=True)
            next(iter(queued))
            reply = complete(server)
            assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        wait_for(lambda: complete(server).status == 200)
        assert is_serving(server.address)


@pytest.mark.slow
def test_the_default_model_answers(smollm_server):
    question = "What is the capital of France?"
    command = [*PELTON, "generate", "--address", smollm_server.address, "--temperature", "0"]
    command += ["--max-tokens", "12", question]
    assert "Paris" in subprocess.check_output(command, text=True, timeout=TIMEOUT)
    assert fetch(smollm_server, "/v1/models").json["data"][0]["id"] == SMOLLM

    tokenizer = Tokenizer.from_file(str(find_checkpoint(SMOLLM) / "tokenizer.json"))
    with smollm_server.client() as client:
        pieces = list(client.generate("🌵 日本語 🌵 日本語 🌵", max_tokens=16, temperature=0))
    whole = joined(pieces)
    assert whole.text == tokenizer.decode(whole.token_ids) and not whole.text.isascii()
