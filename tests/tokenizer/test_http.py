"""The OpenAI-compatible routes, in front of a scripted engine."""

import json
import math
import tomllib
from pathlib import Path

import pytest

from pelton.v1.common_pb2 import Error, SamplingParams
from pelton_common.errors import Code
from pelton_tokenizer.limits import MAX_REQUEST_BYTES
from tests.calls import chat, complete, fetch, send
from tests.scripted_engine import CACHED_TOKENS
from tests.server import wait_for
from tests.vocabularies import CLOCK, END_ID, START_ID, WEATHER


@pytest.fixture
def server(scripted_server):
    return scripted_server


def sent_to_engine(server, call, *args, **body):
    script = server.engine.script([END_ID])
    reply = call(server, *args, cache_salt=script.salt, **body)
    assert reply.status == 200, reply.text
    return script.starts[0]


def test_a_streamed_chat_joins_to_the_unstreamed_one(server, spell):
    text = "one 🌵\n\ndata: [DONE]\n\n\u2028data: {}\u0085two"
    script = server.engine.script(spell(text, "</s>"), step_seconds=0.001)
    body = {"cache_salt": script.salt, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **body).json
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **body).events
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert whole["usage"]["completion_tokens"] == 2 * len(script.tokens)
    assert whole["usage"]["prompt_tokens"] == len(script.starts[0].prompt_ids)
    assert whole["usage"]["prompt_tokens_details"] == {"cached_tokens": CACHED_TOKENS}
    for index, choice in enumerate(whole["choices"]):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert choice["message"] == {"role": "assistant", "content": text}
        assert "".join(part["delta"].get("content", "") for part in parts) == text
        assert [part["delta"].get("role") for part in parts[:2]] == ["assistant", None]
        assert [p["finish_reason"] for p in parts] == [None] * (len(parts) - 1) + ["stop"]
        positions = [entry for part in parts for entry in part["logprobs"]["content"]]
        assert positions == choice["logprobs"]["content"]
        assert bytes(b for entry in positions for b in entry["bytes"]).decode() == text + "</s>"


def test_usage_counts_tokens_that_bring_no_text(server, spell):
    script = server.engine.script(spell("🌵🌵", "</s>"), step_seconds=0.002)
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = complete(server, cache_salt=script.salt, stream=True, stream_options=options).events
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[-2:] == [9, 9]


def test_streamed_tool_calls_join_to_the_unstreamed_ones(server, spell):
    calls = [{"name": "weather", "arguments": {"s": "}é"}}, {"name": "clock", "arguments": {}}]
    text = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    script = server.engine.script(spell(text, "</s>"), step_seconds=0.0005)
    tools = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]
    body = {"cache_salt": script.salt, "tools": tools}
    [choice] = chat(server, **body).json["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    assert [f | {"arguments": json.loads(f["arguments"])} for f in functions] == calls

    deltas = [event["choices"][0]["delta"] for event in chat(server, stream=True, **body).events]
    streamed = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert [(call["index"], call["function"]) for call in streamed] == [*enumerate(functions)]
    assert not any(delta.get("content") for delta in deltas)
    [choice] = chat(server, parallel_tool_calls=False, **body).json["choices"]
    assert len(choice["message"]["tool_calls"]) == 1


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [("hi", ["hi"]), (["hi", "go"], ["hi", "go"]), ([67], ["a"]), ([[67], [68, 69]], ["a", "bc"])],
)
def test_completions_take_text_ids_and_batches(server, spell, prompt, texts):
    script = server.engine.script(spell("!", "</s>"))
    choices = complete(server, prompt, cache_salt=script.salt, n=2, echo=True).json["choices"]
    expected = [f"{text}!" for text in texts for _ in range(2)]
    assert [(choice["index"], choice["text"]) for choice in choices] == [*enumerate(expected)]


def test_each_input_has_exactly_one_owner_of_the_start_token(server):
    for call in (chat, complete):
        ids = list(sent_to_engine(server, call).prompt_ids)
        assert ids[0] == START_ID and ids.count(START_ID) == 1
    assert sent_to_engine(server, complete, [5, 6]).prompt_ids == [5, 6]


def test_text_parts_are_text_and_other_parts_are_refused_by_name(server):
    parts = sent_to_engine(server, chat, [{"type": "text", "text": "ping"}])
    assert parts.prompt_ids == sent_to_engine(server, chat, "ping").prompt_ids
    image = {"type": "image_url", "image_url": {"url": f"{server.url}/image"}}
    assert "type 'image_url'" in chat(server, [image]).refusal


@pytest.mark.parametrize(
    ("body", "params"),
    [
        ({"stop": None, "logprobs": None, "user": "u", "store": False, "best_of": 1}, {}),
        ({"seed": -5}, {"seed": 2**64 - 5}),
        ({"top_k": -1, "temperature": 0, "stop": ""}, {"top_k": 0, "temperature": 0}),
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"logit_bias": {"511": 100}}, {"logit_bias": {511: 100}}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"max_tokens": -1, "priority": -3}, {"priority": -3}),
        (
            {"response_format": {"type": "json_object", "schema": {"const": 1}}},
            {"json_schema": '{"const": 1}'},
        ),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": '{"type": "object"}'}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
            {"json_schema": '{"const": 1}'},
        ),
        ({"structured_outputs": {"choice": ["a.b", "c d"]}}, {"regex": r"a\.b|c d"}),
        ({"guided_grammar": 'start: "a"'}, {"lark_grammar": 'start: "a"'}),
    ],
)
def test_fields_become_sampling_parameters(server, body, params):
    start = sent_to_engine(server, chat, **{"seed": 0} | body)
    assert start.params == SamplingParams(**{"seed": 0} | params)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_prediction_reaches_the_engine_as_tokens_however_long_it_is(server, in_parts):
    parts = [{"type": "text", "text": "the quick"}, {"type": "text", "text": " fox" * 100_000}]
    content = parts if in_parts else "".join(part["text"] for part in parts)
    start = sent_to_engine(server, chat, prediction={"type": "content", "content": content})
    text = fetch(server, "/detokenize", {"tokens": start.params.predicted_token_ids[:]}).json[
        "prompt"
    ]
    assert text.startswith("the quick fox fox fox")


FLOATS = ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e39])
def test_numbers_that_are_not_finite_are_refused_by_name(server, value):
    for field in [*FLOATS, "frequency_penalty"]:
        assert chat(server, **{field: value}).refusal.startswith(f"{field} is ")
    assert chat(server, logit_bias={"5": value}).refusal.startswith("logit_bias")


@pytest.mark.parametrize(
    ("call", "field", "value"),
    [
        (chat, "seed", 2**70),
        (chat, "logit_bias", {"-2": 1}),
        (chat, "logit_bias", {"abc": 1}),
        (chat, "max_tokens", -2),
        (chat, "top_logprobs", 50),
        (complete, "logprobs", 21),
        (chat, "logprob_token_ids", [5] * 129),
        (chat, "lora", [{"id": 0, "scale": 1}]),
        (chat, "n", 0),
        (chat, "stop", 5),
        (chat, "tool_choice", "sometimes"),
        (chat, "top_logprobs", 2),
        (chat, "response_format", {"type": "json_schema"}),
        (chat, "structured_outputs", {"structural_tag": "x"}),
        (chat, "use_beam_search", True),
        (complete, "suffix", "end"),
        (complete, "best_of", 2),
        (complete, "prompt", [3, -7]),
        (complete, "prompt", [3, "a"]),
        (complete, "prompt", None),
    ],
)
def test_a_bad_or_unsupported_field_is_refused_by_name(server, call, field, value):
    reply = call(server, stream=True, **{field: value})
    assert reply.refusal.startswith(field)
    assert reply.json["error"]["param"].split(".")[0] == field


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b"\xff", b"[" * 9999], ids=range(6)
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "the body" in fetch(server, "/v1/completions", body).refusal


def test_a_message_whose_content_is_misspelt_is_refused(server):
    reply = chat(server, messages=[{"role": "assistant"}, {"role": "user", "contents": "hi"}])
    assert reply.refusal.startswith("messages[1]: content is missing")


def test_a_batch_cannot_multiply_its_settings_without_bound(server):
    assert "limit is 512" in complete(server, ["hi"] * 257, n=2).refusal
    assert (
        "times the completions" in complete(server, ["hi"] * 99, guided_regex="a" * 10**6).refusal
    )


def test_minus_infinity_is_floored(server):
    script = server.engine.script([70, END_ID], top_logprobs=[-0.3133, -1.3133, -math.inf])
    reply = chat(server, cache_salt=script.salt, logprobs=True, top_logprobs=3)
    top = reply.json["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [entry["logprob"] for entry in top] == pytest.approx([-0.3133, -1.3133, -9999.0])


@pytest.mark.parametrize("length", [5, 100, 5000])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_and_then_the_output(server, max_tokens, length):
    script = server.engine.script([70, END_ID])
    body = {"cache_salt": script.salt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    [choice] = complete(server, [67] * length, **body).json["choices"]
    scores = choice["logprobs"]
    assert scores["tokens"] == ["a"] * length + ["d", "</s>"][:max_tokens]
    assert scores["token_logprobs"] == [None] + [-0.5] * (length + max_tokens - 1)
    assert scores["top_logprobs"][:2] == [None, {"a": -0.5}]
    assert scores["text_offset"] == list(range(length + max_tokens))


def test_an_error_is_a_status_before_the_first_token_and_an_event_after_it(server):
    busy = Error(code=Code.RESOURCE_EXHAUSTED, message="busy")
    reply = chat(server, stream=True, cache_salt=server.engine.script([], error=busy).salt)
    assert (reply.status, reply.headers["retry-after"]) == (429, "1")
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    broken = server.engine.script([70, 70], error=Error(code=Code.INTERNAL, message="NaN"))
    *tokens, last = chat(server, stream=True, cache_salt=broken.salt).events
    assert tokens and last["error"]["message"] == "NaN"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_request(server, stream):
    script = server.engine.script([70] * 9, pause_after=1)
    body = {"prompt": "hi", "cache_salt": script.salt, "stream": stream}
    connection = send(server, "/v1/completions", body)
    wait_for(lambda: script.running == 1)
    connection.close()
    wait_for(lambda: script.running == 0)


def test_a_body_may_be_large_up_to_the_limit(server):
    assert len(sent_to_engine(server, complete, [300] * (1 << 20)).prompt_ids) == 1 << 20
    reply = complete(server, "a" * MAX_REQUEST_BYTES)
    assert reply.status == 413 and str(MAX_REQUEST_BYTES) in reply.text
    assert complete(server).status == 200


def test_models_and_routes_are_found_or_not(server):
    [card] = fetch(server, "/v1/models").json["data"]
    assert (card["id"], card["root"]) == ("m", "m")
    assert fetch(server, "/v1/models/m").json == card
    assert chat(server, model="m").json["model"] == "m"
    for reply in (chat(server, model="other"), fetch(server, "/v1/models/o/m"), fetch(server, "/")):
        assert reply.status == 404 and reply.json["error"]["message"]
    assert fetch(server, "/v1/completions").status == 405
    assert fetch(server, "/health").status == 200


def test_only_a_path_outside_v1_is_blamed_on_the_base_url(server):
    for path, blamed in [
        ("/v1/moderations", False),
        ("/chat/completions", True),
        ("/v1/v1/x", True),
    ]:
        message = fetch(server, path, {}).json["error"]["message"]
        assert path in message and ("base URL" in message) == blamed


def test_the_version_is_that_of_the_package(server):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert fetch(server, "/version").json == {"version": project["version"]}


def test_tokenize_and_detokenize(server, spell):
    def tokenize(**body):
        return fetch(server, "/tokenize", body).json["tokens"]

    assert tokenize(prompt="hi") == [START_ID, *spell("hi")]
    assert tokenize(prompt="hi", add_special_tokens=False) == spell("hi")
    messages = [{"role": "user", "content": "hi"}]
    assert tokenize(messages=messages) == sent_to_engine(server, chat).prompt_ids
    assert fetch(server, "/detokenize", {"tokens": tokenize(prompt="é")}).json == {"prompt": "<s>é"}
    assert fetch(server, "/tokenizer_info").json["eos_token"] == "</s>"
