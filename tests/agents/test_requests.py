"""What agents send and their users cannot change is served, in every dialect."""

import base64
import json

import pytest

from tests.calls import chat, complete, fetch
from tests.dialects import BODIES, CHAT, MESSAGES, RESPONSES, USER, with_history
from tests.fixtures import serve_scripted
from tests.replies import Model
from tests.server import wait_for
from tests.vocabularies import END_ID, THINKING_TEMPLATE, save_vocabulary, thinking_tokenizer

CONTEXT = 2048
URL = "data:image/png;base64,AAAA"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": URL}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}
HOSTED = {"type": "web_search_20250305", "name": "web_search"}
ANSWER = {"role": "assistant", "content": "ok"}
every_dialect = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    return save_vocabulary(folder, thinking_tokenizer(), chat_template=THINKING_TEMPLATE)


@pytest.fixture(scope="module")
def server(folder):
    with serve_scripted(folder, "--log-format", "json", max_context=CONTEXT) as server:
        server.model = Model(folder)
        yield server


def sent(server, path, **body):
    """The prompt and the parameters that reach the engine, and the log's `left_out`."""
    script = server.engine.script([END_ID])
    id = f"request-{script.salt}."
    body = BODIES[path] | {"cache_salt": script.salt} | body
    reply = fetch(server, path, body, {"x-request-id": id})
    assert reply.status == 200, reply.text
    [line] = wait_for(lambda: [line for line in server.output.splitlines() if id in line])
    [start] = script.starts
    prompt = server.model.tokenizer.decode(start.prompt_ids, False)
    return prompt, start.params, json.loads(line).get("left_out")


def tool_turn(path, *contents, **fields):
    """A call for each result, and the results in the other order."""
    pairs = [(f"call{number}", content) for number, content in enumerate(contents)]
    if path == CHAT:
        calls = [{"id": id, "function": {"name": "weather"}} for id, _ in pairs]
        results = [{"role": "tool", "tool_call_id": id, "content": c} for id, c in pairs]
        return [{"role": "assistant", "tool_calls": calls}, *results[::-1]]
    if path == RESPONSES:
        calls = [{"type": "function_call", "call_id": id, "name": "weather"} for id, _ in pairs]
        results = [{"type": "function_call_output", "call_id": i, "output": c} for i, c in pairs]
        return calls + results[::-1]
    calls = [{"type": "tool_use", "id": id, "name": "weather"} for id, _ in pairs]
    results = [{"type": "tool_result", "tool_use_id": i, "content": c, **fields} for i, c in pairs]
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": results[::-1]}]


@every_dialect
def test_results_stand_in_their_calls_order(server, path):
    prompt, _, _ = sent(server, path, **with_history(path, [USER, *tool_turn(path, "1st", "2nd")]))
    assert prompt.index("1st") < prompt.index("2nd")


@every_dialect
def test_max_tokens_is_a_ceiling_and_only_a_prompt_with_no_room_is_refused(server, path):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 32_000}
    prompt, params, _ = sent(server, path, **limit)
    assert len(server.model.spell(prompt)) + params.max_tokens == CONTEXT
    long = with_history(path, [USER | {"content": "x" * CONTEXT}])
    assert "the prompt is too long" in fetch(server, path, BODIES[path] | long | limit).refusal


def test_a_message_that_fills_the_context_says_so(server):
    body = BODIES[MESSAGES] | {"cache_salt": server.engine.script([70] * CONTEXT).salt}
    replies = [fetch(server, MESSAGES, body | {"max_tokens": most}).json for most in (9, 32_000)]
    reasons = [reply["stop_reason"] for reply in replies]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


@every_dialect
def test_a_hosted_tool_is_left_out_and_logged_but_cannot_be_forced(server, path):
    tools = [HOSTED, *BODIES[path]["tools"], {"type": "my secret"}]
    prompt, _, left_out = sent(server, path, tools=tools)
    assert (prompt, None) == sent(server, path)[::2] and left_out == "hosted_tool,web_search"
    choice = {"type": "tool", "name": "web_search"} if path == MESSAGES else {"type": "web_search"}
    refusal = fetch(server, path, BODIES[path] | {"tools": tools, "tool_choice": choice}).refusal
    assert "'web_search', but pelton hosts no tools" in refusal


@every_dialect
def test_an_image_is_refused_only_in_what_the_user_has_just_sent(server, path):
    picture = USER | {"content": [IMAGES[path]]}
    for history in (
        [picture, ANSWER, USER],
        [picture, USER],  # the user goes on after the refusal
        [USER, *tool_turn(path, [IMAGES[path]])],
        [USER, *tool_turn(path, "See below."), picture],  # as opencode relays one
    ):
        prompt, _, left_out = sent(server, path, **with_history(path, history))
        assert "[An image was left out" in prompt and "AAAA" not in prompt and left_out == "image"
    body = BODIES[path] | with_history(path, [USER, *tool_turn(path, "a"), ANSWER, picture])
    assert repr(IMAGES[path]["type"]) in fetch(server, path, body).refusal


TEXT_FILE = "data:text/plain;base64," + base64.b64encode(b"Zq7").decode()
TEXT = [{"type": "text", "text": "Zq7"}]
FOUND = [{"type": "web_search_result", "title": "Zq7", "encrypted_content": "AAAA"}]


@pytest.mark.parametrize(
    ("path", "history"),
    [
        (MESSAGES, tool_turn(MESSAGES, [{"type": "tool_reference", "tool_name": "Zq7"}])),
        (MESSAGES, tool_turn(MESSAGES, [{"type": "search_result", "content": TEXT}])),
        (MESSAGES, [{"type": "document", "source": {"type": "text", "data": "Zq7"}}]),
        (MESSAGES, [{"type": "document", "source": {"type": "content", "content": TEXT}}]),
        (MESSAGES, [{"type": "server_tool_use", "name": "web_search", "input": {"q": "Zq7"}}]),
        (MESSAGES, [{"type": "web_search_tool_result", "content": FOUND}]),
        (RESPONSES, [{"type": "input_file", "file_data": TEXT_FILE}]),
        (RESPONSES, [{"type": "web_search_call", "action": {"query": "Zq7"}}, USER]),
        (CHAT, [{"type": "file", "file": {"file_data": TEXT_FILE}}]),
    ],
    ids=range(9),
)
def test_whatever_has_a_text_form_is_shown_as_text(server, path, history):
    history = history if "role" in history[-1] else [USER | {"content": history}]
    prompt, _, left_out = sent(server, path, **with_history(path, [USER, *history]))
    assert "Zq7" in prompt and "AAAA" not in prompt and left_out is None


def test_a_failed_result_says_so_and_thinking_between_tools_is_off(server):
    history = [USER, *tool_turn(MESSAGES, "", "No such city.", is_error=True)]
    prompt, _, _ = sent(server, MESSAGES, messages=history, thinking={"type": "between_tools"})
    assert prompt.count("[The tool failed.]") == 2 and "No such city." in prompt
    assert prompt.endswith("<think></think>")


def test_the_servers_defaults_hold_until_a_request_says_otherwise(folder):
    sampling = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 100}
    flags = ["--override-generation-config", json.dumps(sampling), "--log-format", "json"]
    flags += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    flags += ["--no-constrain-tool-calls", "--served-name", "first,second"]
    with serve_scripted(folder, *flags) as server:
        server.model = Model(folder)
        for path in BODIES:
            prompt, params, _ = sent(server, path, model="second", top_k=0)
            assert prompt.endswith("<think></think>") and not params.lark_grammar
            assert (params.temperature, params.top_k, params.max_tokens) == (0.5, 0, 100)
        for body in {"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": 1}}:
            prompt, params, _ = sent(server, CHAT, max_tokens=5, **body)
            assert "<think>" not in prompt and (params.top_k, params.max_tokens) == (7, 5)
        assert [m["id"] for m in fetch(server, "/v1/models").json["data"]] == ["first", "second"]
        assert fetch(server, "/v1/models/second").json["id"] == "second"
        assert complete(server, model="second").json["model"] == "first"
        assert chat(server, model="third").status == 404
