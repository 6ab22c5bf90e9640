"""Chat completions, Responses and Messages, by their SDKs' own types, on a scripted engine."""

import itertools
import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from pelton.v1.common_pb2 import Error
from pelton_common.errors import Code
from tests.calls import chat, fetch, joined
from tests.dialects import (
    ANTHROPIC_WEATHER,
    BODIES,
    CHAT,
    MESSAGES,
    RESPONSES,
    USER,
    next_turn,
    with_history,
)
from tests.fixtures import serve_scripted
from tests.replies import Model
from tests.server import PELTON, TIMEOUT
from tests.vocabularies import (
    END_ID,
    THINKING_TEMPLATE,
    WEATHER,
    save_vocabulary,
    thinking_tokenizer,
)

OSLO = {"city": "Oslo", "warm": False}
TYPES = {
    CHAT: (ChatCompletion, TypeAdapter(ChatCompletionChunk)),
    RESPONSES: (Response, TypeAdapter(ResponseStreamEvent)),
    MESSAGES: (Message, TypeAdapter(RawMessageStreamEvent)),
}


def call(name="weather", arguments=OSLO):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SAID = f"<think>Cold?</think>Let me see.\n{call()}\n{call()}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    return save_vocabulary(folder, thinking_tokenizer(), chat_template=THINKING_TEMPLATE)


@pytest.fixture(scope="module")
def server(folder):
    with serve_scripted(folder) as server:
        server.model = Model(folder)
        yield server


def script(server, said="ok", **settings):
    return server.engine.script([*server.model.spell(said), END_ID], **settings)


def ask(server, path, played, **body):
    """The reply, or its events, once the SDK's types have taken each."""
    reply = fetch(server, path, BODIES[path] | {"cache_salt": played.salt} | body)
    assert reply.status == 200, reply.text
    whole_type, event_type = TYPES[path]
    if not body.get("stream"):
        whole_type.model_validate_json(reply.text, strict=True)
        return reply.json
    for event in reply.events:
        if event != {"type": "ping"}:  # which the SDK passes over, and has no type for
            event_type.validate_json(json.dumps(event), strict=True)
    return reply.events


def sent(server, path, **body):
    """The prompt and the parameters that reach the engine."""
    played = script(server)
    ask(server, path, played, **body)
    [start] = played.starts
    return server.model.tokenizer.decode(start.prompt_ids, False), start.params


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        dropped = ("id", "call_id", "created_at")
        return {key: without_ids(item) for key, item in value.items() if key not in dropped}
    return value


def test_chat_returns_reasoning_apart_counts_it_and_can_leave_it_in(server):
    played = script(server, SAID)
    whole = ask(server, CHAT, played)
    message = whole["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Cold?", "Let me see.")
    thought = len(server.model.spell("Cold?"))
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": thought}

    *chunks, last = ask(server, CHAT, played, stream=True, stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key]
    assert last["usage"] == whole["usage"]

    left = ask(server, CHAT, played, reasoning_format="none")["choices"][0]["message"]
    assert left["content"] == "<think>Cold?</think>Let me see." and len(left["tool_calls"]) == 2
    assert "reasoning_content" not in left


def test_grpc_splits_only_when_asked_and_chat_dims_it_on_a_terminal(server, monkeypatch):
    played = script(server, "<think>a</think>b")
    with server.client() as client:
        whole = joined(client.chat("hi", cache_salt=played.salt))
        apart = joined(client.chat("hi", cache_salt=played.salt, split_reasoning=True))
    assert (whole.reasoning, whole.text) == ("", "<think>a</think>b")
    assert (apart.reasoning, apart.text, apart.end.usage.reasoning_tokens) == ("a", "b", 1)

    monkeypatch.setitem(server.engine._scripts, "", played)  # the command sends no salt
    terminal, theirs = pty.openpty()
    command = [*PELTON, "chat", "--address", server.address]
    subprocess.run(command, input=b"hi\nmore\n", stdout=theirs, timeout=TIMEOUT, check=True)
    assert os.read(terminal, 4096).startswith(b"\x1b[2ma\x1b[22m\r\n\r\nb\r\n")
    os.close(terminal), os.close(theirs)
    assert "<think>a</think>b" in server.model.tokenizer.decode(played.starts[-1].prompt_ids)


def test_the_servers_defaults_hold_unless_a_request_has_its_own(folder):
    flags = ["--reasoning-format", "none", "--default-temperature", 0.25]
    with serve_scripted(folder, *flags) as server:
        server.model = Model(folder)
        played = script(server, "<think>a</think>b")
        for body, content in (({}, "<think>a</think>b"), ({"reasoning_format": "auto"}, "b")):
            assert ask(server, CHAT, played, **body)["choices"][0]["message"]["content"] == content
        given = [sent(server, CHAT, temperature=each)[1].temperature for each in (None, 0)]
        assert given == [0.25, 0]


def test_a_response_has_the_same_items_streamed_and_whole(server):
    whole = ask(server, RESPONSES, script(server, SAID))
    reasoning, message, *calls = whole["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Cold?"}]
    assert message["content"][0]["text"] == "Let me see." and whole["status"] == "completed"
    assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [("weather", OSLO)] * 2
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 1

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    for per_step in (1, 7, 999):
        played = script(server, SAID, per_step=per_step)
        events = ask(server, RESPONSES, played, stream=True)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert without_ids(events[-1]["response"]) == without_ids(whole)
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
        salt = {"cache_salt": played.salt}
        with client.responses.stream(model="m", extra_body=salt, **BODIES[RESPONSES]) as stream:
            texts = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert texts[-1] == stream.get_final_response().output_text == "Let me see."

    cut = ask(server, RESPONSES, played, max_output_tokens=3, stream=True)[-1]
    assert cut["type"] == "response.incomplete"
    assert cut["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_namespace_and_custom_tools_come_back_as_they_were_declared(server):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+/\\n"}
    tools = [
        {"type": "namespace", "name": "sky", "tools": BODIES[RESPONSES]["tools"]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "custom", "name": "note"},
    ]
    said = call("sky.weather") + call("patch", {"input": "aa/\n"}) + call("note", {"input": "b"})
    played = script(server, said)
    output = ask(server, RESPONSES, played, tools=tools, stream=True)[-1]["response"]["output"]
    assert [(item.get("namespace"), item["name"], item.get("input")) for item in output] == [
        ("sky", "weather", None),
        (None, "patch", "aa/\n"),
        (None, "note", "b"),
    ]
    assert "%lark" in played.starts[0].params.lark_grammar
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "done"}
    prompt, _ = sent(server, RESPONSES, tools=tools, input=[USER, *output, result])
    assert said in prompt.replace("</tool_call>\n", "</tool_call>") and "tool c: done" in prompt

    for choice in (
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "sky"}]},
    ):
        lark = sent(server, RESPONSES, tools=tools, tool_choice=choice)[1].lark_grammar
        assert "sky.weather" in lark and "patch" not in lark


def test_a_message_has_the_same_blocks_streamed_and_whole(server):
    whole = ask(server, MESSAGES, script(server, SAID))
    thinking, text, *calls = whole["content"]
    assert (thinking["thinking"], text["text"]) == ("Cold?", "Let me see.")
    assert [each["input"] for each in calls] == [OSLO] * 2 and whole["stop_reason"] == "tool_use"

    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    counted = client.messages.count_tokens(model="m", messages=[USER], tools=[ANTHROPIC_WEATHER])
    usage = whole["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (
        counted.input_tokens - 1,
        1,
    )
    for per_step in (1, 7, 999):
        played = script(server, SAID, per_step=per_step)
        assert ask(server, MESSAGES, played, stream=True)[-1] == {"type": "message_stop"}
        salt = {"cache_salt": played.salt}
        with client.messages.stream(model="m", extra_body=salt, **BODIES[MESSAGES]) as stream:
            final = stream.get_final_message().model_dump(exclude_none=True)
        assert without_ids(final) | {"stop_sequence": None} == without_ids(whole)

    stopped = ask(server, MESSAGES, played, stop_sequences=["?", " me"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", " me")
    assert ask(server, MESSAGES, played, max_tokens=3)["stop_reason"] == "max_tokens"


def test_the_billing_header_is_dropped_and_a_later_system_message_keeps_its_place(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b;"},
        {"type": "text", "text": "Rules.", **cached},
    ]
    messages = [USER, {"role": "system", "content": "Late."}, USER]
    prompt, _ = sent(server, MESSAGES, system=system, messages=messages, tools=[])
    assert prompt.split("\n</s>\n")[:3] == ["<s>\nsystem: Rules.", "user: hi", "system: Late."]


@pytest.mark.parametrize("path", BODIES)
def test_each_turn_of_a_tool_loop_starts_with_the_last_prompt_and_its_reply(server, path):
    played, history = script(server, SAID, per_step=999), [USER]
    for _ in range(10):
        body = with_history(path, history)
        history = history + next_turn(path, ask(server, path, played, **body))
    prompts = [server.model.tokenizer.decode(start.prompt_ids, False) for start in played.starts]
    assert all(now.startswith(last + SAID) for last, now in itertools.pairwise(prompts))
    assert prompts[-1].count(": 2\n") == 18


@pytest.mark.parametrize(
    ("path", "body", "ending", "in_grammar"),
    [
        (CHAT, {"reasoning_effort": "none"}, "<think></think>", ""),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "<think></think>", ""),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "<think></think>", ""),
        (CHAT, {"reasoning_effort": "high", "reasoning_budget": 7}, ": ", "{0,7}"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 7}}, ": ", "{0,7}"),
        (CHAT, {"guided_grammar": 'root ::= "yes" | "no"'}, ": ", '"yes"'),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"const": 7}}}}, "", "7"),
        (
            MESSAGES,
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}},
            "",
            '"const": 7',
        ),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": {"uniqueItems": True}}},
            "",
            '"lenient": true',
        ),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "", "Lima"),
        (MESSAGES, {"tools": [ANTHROPIC_WEATHER | {"strict": True}]}, "", "Lima"),
        (
            CHAT,
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": BODIES[CHAT]["tools"]},
                }
            },
            "",
            "Lima",
        ),
        (MESSAGES, {"messages": [USER, {"role": "assistant", "content": "It"}]}, ": It", ""),
        (
            CHAT,
            {
                "messages": [USER, {"role": "assistant", "content": "It", "reasoning": "a"}],
                "continue_final_message": True,
                "add_generation_prompt": False,
            },
            ": <think>a</think>It",
            "",
        ),
    ],
    ids=range(14),
)
def test_each_dialects_fields_reach_the_prompt_and_the_grammar(
    server, path, body, ending, in_grammar
):
    prompt, params = sent(server, path, **({} if in_grammar else {"tools": []}) | body)
    assert prompt.endswith(ending)
    assert in_grammar in params.lark_grammar and bool(in_grammar) == bool(params.lark_grammar)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"reasoning_effort": "extreme"}, "reasoning_effort is 'extreme'"),
        (CHAT, {"guided_grammar": "root ::= ("}, "not valid GBNF"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "funtion", **WEATHER}]}, "funtion"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [USER | {"content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "nope"}}, "'nope' is not among"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (MESSAGES, {"messages": [USER | {"content": [{"text": "hi"}]}]}, "with a `type`"),
        (MESSAGES, {"messages": [USER | {"content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"thread": {"type": "create"}}, "keeps no state"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
    ],
    ids=range(12),
)
def test_what_is_not_served_is_refused_by_name(server, path, body, named):
    reply = fetch(server, path, BODIES[path] | body)
    assert named in reply.refusal
    if path == MESSAGES:
        assert ErrorResponse.model_validate(reply.json).error.type == "invalid_request_error"


def test_a_grammar_that_the_engine_refuses_is_blamed_on_its_tool(server):
    tools = [WEATHER, {"name": "f", "strict": True, "parameters": {"not": {}}}]
    refusal = Error(code=Code.INVALID_ARGUMENT, message=server.model.ask(tools=tools).refusal())
    salt = server.engine.script([], error=refusal).salt
    reply = chat(server, tools=[{"function": tool} for tool in tools], cache_salt=salt)
    assert reply.refusal.startswith("tool f cannot be used") and '["not"]' in reply.refusal


def test_a_failure_in_mid_stream_is_each_dialects_own_event(server):
    error = Error(code=Code.INTERNAL, message="broken")
    played = server.engine.script(server.model.spell("abc"), error=error)
    *_, problem, failed = ask(server, RESPONSES, played, stream=True)
    assert (problem["type"], problem["message"]) == ("error", "broken")
    assert failed["response"]["status"] == "failed"
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    salt = {"cache_salt": played.salt}
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(client.messages.create(model="m", stream=True, extra_body=salt, **BODIES[MESSAGES]))


def test_a_stream_is_kept_alive_while_a_call_is_held(server):
    played = script(server, call(), per_step=10, step_seconds=0.5)
    with ThreadPoolExecutor() as threads:
        chunks, events, blocks = threads.map(lambda p: ask(server, p, played, stream=True), BODIES)
    assert {} in [chunk["choices"][0]["delta"] for chunk in chunks[1:-1]]
    assert [event["type"] for event in events].count("response.in_progress") > 1
    assert {"type": "ping"} in blocks
