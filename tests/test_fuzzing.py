"""Whatever a client sends, the real services answer it or refuse it as the client's mistake."""

import json

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import Chat, ChatMessage, GenerateRequest, TokenIds, Tool, ToolCall
from pelton.v1.tokenizer_pb2 import DetokenizeRequest, TokenizeRequest
from pelton_tokenizer.api.http.messages.body import CountBody, MessagesBody
from pelton_tokenizer.api.http.openai.chat import ChatBody
from pelton_tokenizer.api.http.openai.completions import CompletionBody
from pelton_tokenizer.api.http.openai.tokens import DetokenizeBody, TokenizeBody
from pelton_tokenizer.api.http.responses.body import ResponsesBody
from tests.calls import fetch
from tests.server import TIMEOUT
from tests.vocabularies import CLOCK, WEATHER

pytestmark = pytest.mark.slow
fuzz = settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

# Mostly plausible values, so that requests get past the first check and into the engine.
words = st.sampled_from(["", "a", "user", "clock", "</s>", "{}", "[a-z]+", "(", 'start: "a"', "🌵"])
texts = words | st.text(max_size=12)
counts = st.integers(0, 4) | st.sampled_from([20, 21, 129, 511, 512, 2**31, 2**32 - 1])
floats = st.floats(0, 1, width=32) | st.floats(width=32)
scalars = st.none() | st.booleans() | counts | st.integers() | st.floats() | floats | texts
schema_words = st.sampled_from(
    ["type", "properties", "enum", "const", "$ref", "anyOf", "items", "required", "object", "#"]
)
anything = st.recursive(
    scalars | schema_words,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(schema_words | texts, inner, max_size=3)
    ),
    max_leaves=6,
)
json_texts = texts | anything.map(json.dumps) | st.just(json.dumps(WEATHER["parameters"]))
ids = st.lists(counts, max_size=5)


def some_of(fields, most=3):
    names = st.lists(st.sampled_from(sorted(fields)), max_size=most, unique=True)
    return names.flatmap(lambda names: st.fixed_dictionaries({n: fields[n] for n in names}))


def message(kind, optional, **required):
    fields = st.tuples(st.fixed_dictionaries(required), some_of(optional))
    return fields.map(lambda pair: kind(**pair[0] | pair[1]))


params = message(
    SamplingParams,
    {
        **dict.fromkeys(["top_k", "min_tokens", "logprobs", "prompt_logprobs"], counts),
        **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], floats),
        **dict.fromkeys(["presence_penalty", "frequency_penalty"], floats),
        **{"regex": texts, "lark_grammar": texts, "json_schema": json_texts},
        "seed": st.integers(0, 2**64 - 1),
        "logit_bias": st.dictionaries(counts, floats, max_size=3),
        "stop_token_ids": ids,
        "ignore_eos": st.booleans(),
    },
    max_tokens=st.integers(0, 8) | st.just(2**32 - 1),
)
calls = st.lists(
    message(ToolCall, {"id": texts, "name": texts, "arguments": json_texts}), max_size=2
)
turn = message(
    ChatMessage, {"role": texts, "tool_calls": calls}, role=st.just("user"), content=texts
)
tool = message(
    Tool,
    {"name": texts, "parameters": json_texts, "strict": st.booleans(), "input_grammar": texts},
    name=st.just("clock"),
)
chats = message(
    Chat,
    {
        "tool_choice": st.integers(-1, 3),
        "forced_tool": words,
        "single_tool_call": st.booleans(),
        "template_variables": json_texts,
        "allowed_tools": st.lists(words, max_size=1),
        "reasoning_effort": words,
        "continue_final_message": st.booleans(),
    },
    messages=st.lists(turn, min_size=1, max_size=3),
    tools=st.lists(tool, max_size=1),
)
call_fields = {"stop": st.lists(texts, max_size=2), "n": counts, "cache_salt": texts}
inputs = {"prompt": texts, "chat": chats, "token_ids": st.builds(TokenIds, ids=ids)}
GRPC_REQUESTS = {
    "TextService/Generate": st.one_of(
        message(GenerateRequest, call_fields, params=params, **{name: value})
        for name, value in inputs.items()
    ),
    "TokenizerService/Tokenize": message(TokenizeRequest, {"prompt": texts, "chat": chats}),
    "TokenizerService/Detokenize": st.builds(DetokenizeRequest, token_ids=ids),
}


@pytest.mark.parametrize("method", GRPC_REQUESTS)
def test_no_grpc_request_breaks_the_server(tiny_server, method):
    valid = GRPC_REQUESTS[method].map(lambda request: request.SerializeToString())
    codes = set()
    with grpc.insecure_channel(tiny_server.address) as channel:

        @fuzz
        @given(raw=valid, damage=st.sampled_from([b""] * 12 + [b"\xff", b"\x0a\x01\xff"]))
        def check(raw, damage):
            call = channel.unary_stream(f"/pelton.v1.{method}")(raw + damage, timeout=TIMEOUT)
            try:
                assert list(call)
            except grpc.RpcError:
                assert call.code() == grpc.StatusCode.INVALID_ARGUMENT, call.details()
            codes.add(call.code())

        check()
    assert len(codes) == 2


def objects(**fields):
    return st.fixed_dictionaries({name: value | anything for name, value in fields.items()})


functions = objects(
    function=st.sampled_from([WEATHER, CLOCK]) | objects(name=texts, parameters=anything)
)
flat_tools = objects(
    type=st.sampled_from(["function", "custom"]),
    name=words,
    strict=st.booleans(),
    parameters=anything,
    input_schema=anything,
    format=objects(type=st.just("grammar"), definition=texts),
)
SHAPED = {
    "messages": st.lists(
        objects(role=words, content=st.lists(objects(type=st.just("text"), text=texts), max_size=2))
        | objects(role=st.just("assistant"), tool_calls=st.lists(functions, max_size=2)),
        max_size=2,
    ),
    "prompt": ids | st.lists(ids | texts, max_size=3),
    "tokens": ids,
    "tools": st.lists(functions | flat_tools, max_size=2),
    "tool_choice": st.just("required") | functions,
    "response_format": objects(type=st.just("json_schema"), json_schema=objects(schema=anything)),
    "logit_bias": st.dictionaries(counts.map(str) | texts, scalars, max_size=2),
    "stream_options": objects(include_usage=st.booleans()),
    "max_tokens": st.integers(-1, 8),
    "max_output_tokens": st.integers(-1, 8),
    "input": st.lists(
        objects(role=words, content=texts)
        | objects(type=st.sampled_from(["function_call", "reasoning"]), arguments=json_texts),
        max_size=3,
    ),
}
ROUTES = {
    "/v1/chat/completions": (ChatBody, {"messages": [{"role": "user", "content": "hi"}]}),
    "/v1/completions": (CompletionBody, {"prompt": "hi", "echo": True, "logprobs": 1}),
    "/v1/responses": (ResponsesBody, {"input": "hi", "max_output_tokens": 4}),
    "/v1/messages": (MessagesBody, {"messages": [{"role": "user", "content": "hi"}]}),
    "/v1/messages/count_tokens": (CountBody, {"messages": [{"role": "user", "content": "hi"}]}),
    "/tokenize": (TokenizeBody, {"messages": [{"role": "user", "content": "hi"}]}),
    "/detokenize": (DetokenizeBody, {"tokens": []}),
}


@pytest.mark.parametrize("path", ROUTES)
def test_no_http_request_breaks_the_server(tiny_server, path):
    body_type, valid = ROUTES[path]
    fields = {name: SHAPED.get(name, counts | floats) | anything for name in body_type.model_fields}
    statuses = set()

    @fuzz
    @given(changes=some_of(fields | {"best_of": anything}), stream=st.booleans())
    def check(changes, stream):
        reply = fetch(tiny_server, path, valid | {"max_tokens": 4, "stream": stream} | changes)
        assert reply.status in (200, 400, 404), reply.text
        streamed = reply.headers["content-type"] == "text/event-stream"
        for content in reply.events if streamed else [reply.json]:
            failed = bool(content.get("error")) or content.get("type") == "error"
            assert failed == (reply.status != 200), content
        statuses.add(reply.status)

    check()
    assert {200, 400} <= statuses
