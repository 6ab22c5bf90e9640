"""Whatever multiplies has a limit, which is checked before the work."""

import json
import random
import tracemalloc

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pelton
from pelton.requests import chat_request, prompt_request
from pelton.v1.text_pb2 import GenerateRequest
from pelton_common.errors import RequestError
from pelton_tokenizer import limits
from pelton_tokenizer.api.http.json_parts import json_parts
from pelton_tokenizer.api.wire_count import count_fields
from pelton_tokenizer.text import prompts
from tests.calls import chat, complete, fetch, refusal
from tests.vocabularies import END_ID

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
awkward_text = st.text('[]{},:"\\aé', max_size=6)
json_values = st.recursive(
    st.none() | st.booleans() | st.just(0.5) | st.integers() | awkward_text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(awkward_text, inner, max_size=4),
)


@pytest.fixture
def server(scripted_server):
    return scripted_server


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (chat, {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 3000}),
        (chat, {"n": 128, "logprobs": True, "top_logprobs": 20, "min_tokens": 3000}),
        (complete, {"n": 128, "logprobs": 20, "echo": True, "prompt": [5] * 2000}),
        (complete, {"n": 2, "logprobs": 0, "max_tokens": 8193, "prompt": ["hi"] * 256}),
    ],
)
def test_too_many_log_probabilities_are_refused_before_any_work(server, call, body):
    script = server.engine.script([END_ID])
    message = call(server, cache_salt=script.salt, **body).refusal
    assert f"the limit is {limits.MAX_LOGPROBS}" in message and not script.starts


def test_without_max_tokens_a_call_ends_where_its_log_probabilities_would_pass_the_limit(server):
    script = server.engine.script([END_ID])
    assert chat(server, cache_salt=script.salt, n=4, logprobs=True, top_logprobs=7).status == 200
    assert {start.params.max_tokens for start in script.starts} == {limits.MAX_LOGPROBS // 4 // 8}
    assert chat(server, cache_salt=script.salt, logprobs=True).status == 200
    assert not script.starts[-1].params.HasField("max_tokens")


CALL = {"function": {"name": "f"}}


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"logit_bias": {f"x{i}": "y" for i in range(5000)}}, limits.MAX_BIAS_ENTRIES),
        ({"structured_outputs": {f"x{i}": 0 for i in range(2000)}}, limits.MAX_FIELDS),
        ({"ignored": [[]] * 300_000}, limits.MAX_JSON_NODES),
        ({"ignored": [0] * 2_100_000}, limits.MAX_JSON_VALUES),
        ({"chat_template_kwargs": json.dumps({"a": [[]] * 300_000})}, limits.MAX_JSON_NODES),
        (
            {"messages": [{"role": "assistant", "tool_calls": [CALL] * 9000}] * 2},
            limits.MAX_TOOL_CALLS,
        ),
    ],
    ids=range(6),
)
def test_counts_are_checked_before_entries(server, body, limit):
    assert f"the limit is {limit}" in chat(server, **body).refusal


def test_a_grpc_message_is_counted_before_it_is_parsed(scripted_server):
    raw = b"\x2a\x00" * (limits.MAX_MESSAGE_FIELDS + 1)  # empty stop strings
    with (
        grpc.insecure_channel(scripted_server.address) as channel,
        pytest.raises(grpc.RpcError, match=f"limit of {limits.MAX_MESSAGE_FIELDS} fields"),
    ):
        next(channel.unary_stream("/pelton.v1.TextService/Generate")(raw))


def test_fields_are_counted_at_every_depth_and_in_any_bytes():
    history = [{"role": "assistant", "tool_calls": [{"name": "f" * 300}, {}]}]
    options = {"temperature": 1, "seed": 2**63, "stop_token_ids": [1, 2], "stop": ["a", "b"]}
    raw = chat_request(history, options).SerializeToString()
    assert count_fields(raw, GenerateRequest, 99).fields == 6 + 4 + 2
    assert count_fields(raw, GenerateRequest, 5).fields == 6
    draw = random.Random(0)
    for _ in range(2000):
        broken = raw[: draw.randrange(20)] + draw.randbytes(20)
        assert count_fields(broken, GenerateRequest, 99).fields <= len(broken)


def nodes_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(nodes_in, value.values()))
    return (
        1 + sum(map(nodes_in, value))
        if isinstance(value, list)
        else int(isinstance(value, str | bool | float))
    )


@quick
@given(json_values)
def test_json_is_counted_as_a_parser_would_build_it(value):
    text = [json.dumps(value).encode()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_NODES", nodes_in(value))
        limits.check_json("it", text)
        patch.setattr(limits, "MAX_JSON_NODES", nodes_in(value) - 1)
        with pytest.raises(RequestError):
            limits.check_json("it", text)


def test_text_past_the_limit_of_tokenizing_is_never_encoded_whole(vocabulary_folder, monkeypatch):
    builder, sizes = prompts.PromptBuilder(vocabulary_folder), []
    encode = builder.vocabulary.encode
    monkeypatch.setattr(prompts, "MAX_TOKENIZED", 70_000)
    monkeypatch.setattr(
        builder.vocabulary,
        "encode",
        lambda text, **how: sizes.append(len(text)) or encode(text, **how),
    )
    with pytest.raises(RequestError, match="limit of 70000 tokens"):
        builder.build(prompt_request("7" * 8_000_000, {}))
    assert sum(sizes) < 2 * 70_000
    assert len(builder.build(prompt_request(" three" * 69_999, {})).ids) == 70_000
    with pytest.raises(RequestError, match="limit of 70000 tokens"):
        builder.build(prompt_request("7" * 70_000, {}))


def test_detokenizing_has_a_limit(scripted_client):
    with pytest.raises(pelton.Error, match=f"the limit is {limits.MAX_TOKENIZED}"):
        scripted_client.detokenize([5] * (limits.MAX_TOKENIZED + 1))


def lazily(value):
    if isinstance(value, dict):
        return {name: lazily(member) for name, member in value.items()}
    if isinstance(value, list):
        return map(lazily, value) if len(value) != 2 else list(map(lazily, value))
    return value


@quick
@given(json_values)
def test_json_in_parts_is_the_same_json(value):
    for whole in (value, [value] * 30, [{"short": [value], "long": [value] * 9}] * 9):
        assert json.loads("".join(json_parts(lazily(whole)))) == whole


def test_a_long_array_is_never_whole_in_memory():
    entries = ({"token": "a" * 100, "bytes": [id]} for id in range(20_000))
    tracemalloc.start()
    try:
        size = sum(map(len, json_parts({"choices": [{"content": entries}]})))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 8


def test_a_prompt_past_the_context_gets_the_error_that_clients_know(server, scripted_client):
    context = server.engine.info.max_context
    for reply in (chat(server, min_tokens=context), complete(server, max_tokens=context)):
        assert f"This model's maximum context length is {context} tokens" in reply.refusal
        assert reply.json["error"]["code"] == "context_length_exceeded"
    assert str(context) in refusal(scripted_client.generate("hi", max_tokens=context))


@pytest.mark.slow
def test_litellm_and_langchain_raise_their_own_overflow_errors(server, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm, langchain = map(pytest.importorskip, ("litellm", "langchain_openai"))
    from langchain_core.exceptions import ContextOverflowError

    options = {"base_url": f"{server.url}/v1", "api_key": "unused"}
    options["extra_body"] = {"min_tokens": server.engine.info.max_context}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/m", [{"role": "user", "content": "hi"}], **options)
    with pytest.raises(ContextOverflowError):
        langchain.ChatOpenAI(model="m", **options).invoke("hi")


def test_a_grammar_made_from_tools_cannot_multiply_without_bound(server):
    parameters = {"properties": {"a": {"const": "a" * 300_000}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = chat(server, tools=tools, tool_choice="required", n=128)
    assert f"the limit is {limits.MAX_COPIED_BYTES}" in reply.refusal


def test_a_body_that_is_too_large_is_no_rate_limit(server):
    reply = fetch(server, "/tokenize", b" " * (limits.MAX_REQUEST_BYTES + 1))
    assert (reply.status, reply.json["error"]["type"]) == (413, "invalid_request_error")
    assert "retry-after" not in reply.headers
