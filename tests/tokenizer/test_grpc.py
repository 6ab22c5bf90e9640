"""TextService and TokenizerService, in front of a scripted engine."""

import json
import shutil
import time

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import pelton
from pelton.v1.common_pb2 import Error, FinishReason, SamplingParams
from pelton.v1.text_pb2 import GenerateRequest
from pelton.v1.text_pb2_grpc import TextServiceStub
from pelton_tokenizer import limits
from tests.calls import failure, joined, refusal
from tests.fixtures import serve_scripted
from tests.scripted_engine import CACHED_TOKENS
from tests.server import wait_for
from tests.vocabularies import CLOCK, END_ID, START_ID, WEATHER

Status = grpc.StatusCode


@pytest.fixture
def engine(scripted_server):
    return scripted_server.engine


@pytest.fixture
def client(scripted_client):
    return scripted_client


def test_tokens_are_streamed_as_they_come(engine, client, spell):
    script = engine.script(spell("one", " two", " three", "</s>"), pause_after=1)
    pieces = client.generate("hi", cache_salt=script.salt, seed=0)
    assert next(pieces).text == "one"
    script.pause_after = 2
    assert next(pieces).text == " two"
    script.pause_after = None
    rest = joined(pieces)
    assert (rest.text, rest.end.reason) == (" three", FinishReason.FINISH_REASON_STOP)
    usage = rest.end.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (1 + len(spell("hi")), 4)
    assert (rest.end.seed, script.starts[0].params.seed) == (0, 0)


def test_busy_streams_are_merged_but_never_held_back(engine, client, spell):
    script = engine.script(spell(*"a" * 60, "</s>"), step_seconds=0.001, pause_after=59)
    pieces, seen = client.generate("hi", cache_salt=script.salt, n=64), []
    while sum(len(piece.token_ids) for piece in seen) < 64 * 59:
        seen.append(next(pieces))
    assert len(seen) < 64 * 59
    script.pause_after = None
    seen += pieces
    assert {joined(p for p in seen if p.index == i).text for i in range(64)} == {"a" * 60}


def test_each_input_has_exactly_one_owner_of_the_start_token(engine, client, spell):
    script = engine.script([END_ID])
    joined(client.chat("hi", cache_salt=script.salt))
    joined(client.generate("hi", cache_salt=script.salt))
    joined(client.generate([5, 6], cache_salt=script.salt))
    chat, prompt, ids = (list(start.prompt_ids) for start in script.starts)
    assert chat[0] == START_ID and chat.count(START_ID) == 1
    assert (prompt, ids) == ([START_ID, *spell("hi")], [5, 6])
    assert client.tokenize([{"role": "user", "content": "hi"}]) == chat
    assert client.tokenize("hi") == prompt


def test_detokenize_undoes_tokenize(client):
    ids = client.tokenize("one 🌵</s>" * 500)
    assert client.detokenize(ids) == "one 🌵" * 500
    assert client.detokenize(ids, keep_special_tokens=True) == "<s>" + "one 🌵</s>" * 500
    with pytest.raises(pelton.Error, match=r"INVALID_ARGUMENT.*512.*512"):
        client.detokenize([3, 512])


def test_parameters_reach_the_engine_and_unset_ones_stay_unset(engine, client):
    script = engine.script([END_ID])
    given = {"temperature": 0, "logit_bias": {7: 1.5}, "regex": "a+", "stop_token_ids": [9]}
    whole = joined(client.generate("hi", cache_salt=script.salt, **given))
    assert script.starts[0].params == SamplingParams(seed=whole.end.seed, **given)
    assert whole.end.seed < 2**53
    assert joined(client.generate("hi")).end.seed != whole.end.seed


def test_the_first_completion_has_the_seed_and_calls_share_no_other(client):
    seeds = []
    for seed in (0, 1, 2, 3, 2**64 - 1):
        ends = {piece.index: piece.end.seed for piece in client.generate("hi", n=4, seed=seed)}
        assert ends.pop(0) == seed and max(ends.values()) < 2**53
        seeds += [seed, *ends.values()]
    assert len(set(seeds)) == 20


def test_the_checkpoints_stop_strings_count_as_its_end_tokens_do(
    vocabulary_folder, tmp_path, spell
):
    folder = shutil.copytree(vocabulary_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"stop_strings": "\\nQ:"}')
    with serve_scripted(folder) as server, server.client() as client:
        salt = server.engine.script(spell("tea\nQ: milk", "</s>")).salt
        for options, text in (({"stop": "z"}, "tea"), ({"ignore_eos": True}, "tea\nQ: milk")):
            assert joined(client.generate("hi", cache_salt=salt, **options)).text == text


def test_a_stop_string_ends_the_request_in_the_engine(engine, client, spell):
    said = spell("tea <", "cu", "t> milk")
    script = engine.script([*said, *spell(*"a" * 99)], per_step=10, pause_after=10)
    whole = joined(client.generate("hi", cache_salt=script.salt, stop="<cut>", logprobs=1))
    assert (whole.text, whole.token_ids) == ("tea ", said)
    assert [position.token_id for position in whole.logprobs] == said
    assert whole.end.usage.completion_tokens == len(said)
    assert whole.end.usage.cached_tokens == CACHED_TOKENS
    wait_for(lambda: script.running == 0)


def test_prompt_scores_come_together_in_the_first_piece(engine, client):
    script = engine.script([5, 6, END_ID], step_seconds=0.01)
    for max_tokens in (0, 2):
        options = {"max_tokens": max_tokens, "prompt_logprobs": 2, "cache_salt": script.salt}
        first, *rest = client.generate([7, 8, 9, 10], **options)
        assert [position.token_id for position in first.prompt_logprobs] == [8, 9, 10]
        assert not any(piece.prompt_logprobs for piece in rest)


def test_tool_calls_are_parsed_unless_declined(engine, client, spell):
    text = 'Well.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    script = engine.script(spell(text, "</s>"))
    options = {"tools": [WEATHER, CLOCK], "cache_salt": script.salt}
    whole = joined(client.chat("hi", **options))
    [call] = whole.tool_calls
    assert (whole.text, call.name) == ("Well.", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    assert whole.end.reason == FinishReason.FINISH_REASON_TOOL_CALLS
    assert joined(client.chat("hi", tool_choice="none", **options)).text == text


@pytest.mark.parametrize("code", [Status.INVALID_ARGUMENT, Status.RESOURCE_EXHAUSTED])
def test_the_engines_error_is_the_calls_status(engine, client, code):
    script = engine.script([], error=Error(code=code.value[0], message="no é" * 5000))
    error = failure(client.generate("hi", cache_salt=script.salt))
    assert error.code == code and error.message.startswith("no éno é")


def test_a_caller_that_leaves_frees_its_requests(engine, client):
    script = engine.script([5] * 9, pause_after=1)
    pieces = client.generate("hi", cache_salt=script.salt, n=3)
    next(pieces)
    wait_for(lambda: script.running == 3)
    pieces.close()
    wait_for(lambda: script.running == 0)
    error = failure(client.generate("hi", cache_salt=script.salt, timeout=0.3))
    assert error.code == Status.DEADLINE_EXCEEDED
    wait_for(lambda: script.running == 0)


USER = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("limit", "request_of"),
    [
        (limits.MAX_N, lambda size: {"n": size}),
        (limits.MAX_STOPS, lambda size: {"stop": ["a"] * size}),
        (limits.MAX_STOP_CHARS, lambda size: {"stop": "a" * size}),
        (limits.MAX_SALT_CHARS, lambda size: {"cache_salt": "a" * size}),
        (limits.MAX_MESSAGES, lambda size: {"messages": [USER] * size}),
        (limits.MAX_TOOLS, lambda size: {"tools": [{"name": f"f{i}"} for i in range(size)]}),
        (limits.MAX_PARAMS_BYTES, lambda size: {"regex": "a" * (size - 5)}),
    ],
)
def test_a_limit_admits_its_value_and_names_itself_past_it(client, limit, request_of):
    assert list(client.chat(**{"messages": "hi"} | request_of(limit)))
    message = refusal(client.chat(**{"messages": "hi"} | request_of(limit + 1)))
    assert f"is {limit + 1}, but the limit is {limit}" in message


def test_malformed_requests_are_refused(scripted_server, client):
    assert "messages is empty" in refusal(client.chat([]))
    assert "role is 'robot'" in refusal(client.chat([{"role": "robot"}]))
    assert "empty string" in refusal(client.generate("hi", stop=[""]))
    with grpc.insecure_channel(scripted_server.address) as channel:
        with pytest.raises(grpc.RpcError, match="no input"):
            next(TextServiceStub(channel).Generate(GenerateRequest()))
        for method in ("TextService/Generate", "TokenizerService/Tokenize"):
            with pytest.raises(grpc.RpcError) as caught:
                next(channel.unary_stream(f"/pelton.v1.{method}")(b"\x0a\x02\xff\xff"))
            assert caught.value.code() == Status.INVALID_ARGUMENT


def test_large_messages_pass_every_hop_up_to_the_limit(engine, client):
    script = engine.script([300] * 45_000, per_step=45_000)
    prompt = [300] * (5 << 19)  # two bytes each
    [piece] = client.generate(prompt, cache_salt=script.salt, logprobs=20)
    assert piece.ByteSize() > 5 << 20 and len(piece.logprobs) == 45_000
    assert len(script.starts.pop().prompt_ids) == len(prompt)
    error = failure(client.generate("a" * limits.MAX_REQUEST_BYTES))
    assert error.code == Status.RESOURCE_EXHAUSTED
    assert str(limits.MAX_REQUEST_BYTES) in error.message
    assert joined(client.generate("hi"))


def test_a_stalled_reader_is_dropped_and_slows_no_one(engine, scripted_server, client, spell):
    endless = engine.script([300] * 5_000_000, per_step=500, step_seconds=0.002)
    with scripted_server.client() as stalled:
        pieces = stalled.generate("hi", cache_salt=endless.salt, logprobs=20)
        next(pieces)
        other = engine.script(spell(*"a" * 50, "</s>"))
        assert joined(client.generate("hi", cache_salt=other.salt)).text == "a" * 50
        wait_for(lambda: endless.running == 0)
        error = failure(pieces)
    assert error.code == Status.RESOURCE_EXHAUSTED
    assert str(limits.MAX_UNREAD_TOKENS) in error.message


def test_reflection_lists_the_services(scripted_server):
    with grpc.insecure_channel(scripted_server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"pelton.v1.TextService", "pelton.v1.TokenizerService"} < {*database.get_services()}
        assert database.FindFileContainingSymbol("pelton.v1.TextService").service


@pytest.mark.slow
def test_a_client_that_pings_outlasts_a_silent_minute(engine, client):
    script = engine.script([5, END_ID], pause_after=1)
    pieces = client.generate("hi", cache_salt=script.salt)  # the client pings every 10 s
    first = next(pieces)
    time.sleep(60)
    script.pause_after = None
    assert joined([first, *pieces]).token_ids == [5, END_ID]
