"""The tokenizer service while engines come and go."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy

import grpc
import pytest

from pelton.v1.common_pb2 import Error
from pelton.v1.engine_pb2 import GetEngineInfoResponse
from pelton_common.errors import Code
from tests.calls import chat, failure, fetch, is_serving, joined, send
from tests.scripted_engine import ScriptedEngine
from tests.server import Server, metric, wait_for

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@contextmanager
def tokenizer_service(folder, engine, *flags):
    flags = ["--model", folder, "--engine", engine.address, "--workers", 1, *flags]
    with Server(*flags, command="tokenizer") as server, server.client() as client:
        yield server, client
        assert "Traceback" not in server.output


@pytest.fixture
def engine(scripted_server, scripted_client):
    yield scripted_server.engine
    wait_for(lambda: is_serving(scripted_server.address))


def test_a_stream_goes_on_in_the_next_engine(engine, scripted_server, scripted_client, spell):
    script = engine.script(spell("one 🌵 two", "</s>"), pause_after=4)  # half way into the cactus
    resumed = metric(scripted_server.url, "pelton_resumed_total")
    options = {"frequency_penalty": 1, "max_tokens": 30, "logprobs": 0, "prompt_logprobs": 0}
    pieces, seen = scripted_client.generate([7, 8, 9], cache_salt=script.salt, **options), []
    while sum(len(piece.token_ids) for piece in seen) < 4:
        seen.append(next(pieces))
    engine.stop()
    wait_for(lambda: not is_serving(scripted_server.address))
    assert fetch(scripted_server, "/health").status == 503
    assert metric(scripted_server.url, "pelton_engine_up") == 0
    script.pause_after = None
    engine.start()

    whole = joined([*seen, *pieces])
    assert (whole.text, whole.token_ids) == ("one 🌵 two", script.tokens)
    assert (len(whole.logprobs), len(whole.prompt_logprobs)) == (len(script.tokens), 2)
    assert whole.end.usage.completion_tokens == len(script.tokens)
    first, second = script.starts
    first.params.ClearField("prompt_logprobs")
    assert (second.output_ids, second.params) == (script.tokens[:4], first.params)
    assert metric(scripted_server.url, "pelton_resumed_total") == resumed + 1


def test_a_prompt_that_was_half_scored_is_scored_once(engine, scripted_client):
    script = engine.script([5, 2], pause_after=0)
    pieces = scripted_client.generate([7, 8, 9], prompt_logprobs=0, cache_salt=script.salt)
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(joined, pieces)
        wait_for(lambda: script.running)
        joined(scripted_client.generate("hi"))  # so the first score has arrived too
        engine.stop()
        script.pause_after = None
        engine.start()
    assert [position.token_id for position in whole.result().prompt_logprobs] == [8, 9]


@pytest.mark.parametrize(
    ("before", "after", "resumes"),
    [
        ({"fingerprint": "a"}, {"fingerprint": "a", "model": "moved"}, True),
        ({"fingerprint": "a"}, {"fingerprint": "b"}, False),
    ],
)
def test_a_stream_resumes_only_on_the_same_model(
    engine, scripted_server, scripted_client, monkeypatch, before, after, resumes
):
    def replace_engine(**info):
        engine.stop()
        wait_for(lambda: not is_serving(scripted_server.address))
        monkeypatch.undo()
        monkeypatch.setattr(engine, "info", copy(engine.info))
        engine.info.MergeFrom(GetEngineInfoResponse(**info))
        engine.start()
        wait_for(lambda: is_serving(scripted_server.address))

    script = engine.script([5, 6, 2], pause_after=1)
    try:
        replace_engine(**before)
        assert chat(scripted_server).json.get("system_fingerprint") == before.get("fingerprint")
        pieces = scripted_client.generate("hi", cache_salt=script.salt)
        first = next(pieces)
        replace_engine(**after)
        script.pause_after = None
        if resumes:
            assert joined([first, *pieces]).token_ids == [5, 6, 2]
        else:
            assert "other weights" in failure(pieces).message
        [event, *_] = chat(scripted_server, stream=True).events
        assert event.get("system_fingerprint") == after.get("fingerprint")
    finally:
        replace_engine()


def test_a_request_that_a_serving_engine_loses_fails_alone(engine, scripted_client):
    other = engine.script([5, 6, 2], pause_after=1)
    pieces = scripted_client.generate("hi", cache_salt=other.salt)
    first = next(pieces)
    lost = Error(code=Code.UNAVAILABLE, message="no grammar process", still_serving=True)
    error = failure(scripted_client.generate("hi", cache_salt=engine.script([], error=lost).salt))
    assert (error.code, error.message) == (UNAVAILABLE, lost.message)
    other.pause_after = None
    assert joined([first, *pieces]).token_ids == [5, 6, 2] and len(other.starts) == 1


def test_a_request_is_resumed_only_once(engine, scripted_client):
    script = engine.script([5, 6], error=Error(code=Code.UNAVAILABLE, message="it killed me"))
    assert failure(scripted_client.generate("hi", cache_salt=script.salt)).code == UNAVAILABLE
    assert len(script.starts) == 2


def test_a_draining_engine_finishes_what_it_has(engine, scripted_server, scripted_client):
    script = engine.script([5, 6, 2], pause_after=1)
    pieces = scripted_client.generate("hi", cache_salt=script.salt)
    first = next(pieces)
    engine.set_serving(False)
    wait_for(lambda: not is_serving(scripted_server.address))
    script.pause_after = None
    assert joined([first, *pieces]).token_ids == [5, 6, 2]
    assert len(script.starts) == 1
    engine.set_serving(True)


@pytest.mark.parametrize("resume_timeout", [0, pytest.param(0.3, marks=pytest.mark.slow)])
def test_services_start_in_either_order_and_no_stream_hangs(vocabulary_folder, resume_timeout):
    with ScriptedEngine() as engine:
        engine.stop()
        flags = ["--resume-timeout", resume_timeout]
        with tokenizer_service(vocabulary_folder, engine, *flags) as (server, client):
            wait_for(lambda: is_serving(server.address, "pelton.v1.TokenizerService"))
            assert client.detokenize(client.tokenize("hi")) == "hi"
            assert not is_serving(server.address)
            reply = chat(server)
            assert (reply.status, reply.headers["retry-after"]) == (503, "1")

            engine.start()
            client.wait_until_ready()
            pieces = client.generate("hi", cache_salt=engine.script([5, 2], pause_after=1).salt)
            next(pieces)
            engine.stop()
            assert failure(pieces).code == UNAVAILABLE


@pytest.mark.slow
def test_an_engine_with_another_vocabulary_is_not_used(vocabulary_folder):
    with (
        ScriptedEngine(vocab_size=1000) as engine,
        tokenizer_service(vocabulary_folder, engine) as (server, _),
    ):
        wait_for(lambda: "serves another model" in server.output)
        assert not is_serving(server.address)


def test_sigterm_finishes_open_calls_and_refuses_new_ones(vocabulary_folder):
    with (
        ScriptedEngine() as engine,
        tokenizer_service(vocabulary_folder, engine) as (server, client),
    ):
        server.ready()
        script = engine.script([5, 6, 2], pause_after=1)
        pieces = client.generate("hi", cache_salt=script.salt)
        first = next(pieces)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: fetch(server, "/health").status == 503)
        assert not is_serving(server.address)
        assert failure(client.generate("hi")).code == UNAVAILABLE
        script.pause_after = None
        assert joined([first, *pieces]).token_ids == [5, 6, 2]
        assert server.wait() == 0


@pytest.mark.slow
def test_a_drain_takes_calls_for_its_delay_and_ends_them_at_its_timeout(vocabulary_folder):
    flags = ["--drain-delay", 5, "--drain-timeout", 0.2]
    with (
        ScriptedEngine() as engine,
        tokenizer_service(vocabulary_folder, engine, *flags) as (server, client),
    ):
        server.ready().process.send_signal(signal.SIGTERM)
        wait_for(lambda: not is_serving(server.address))
        assert joined(client.generate("hi"))
        endless = engine.script([70, 2], pause_after=1)
        body = {"prompt": "hi", "stream": True, "cache_salt": endless.salt}
        over_http = send(server, "/v1/completions", body)
        error = failure(client.generate("hi", cache_salt=endless.salt))
        assert error.code == UNAVAILABLE and "shutting down" in error.message
        assert b"shutting down" in over_http.getresponse().read()
        assert server.wait() == 0
