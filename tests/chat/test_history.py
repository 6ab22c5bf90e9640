"""Real templates show the model all that the client sent, whatever its shape."""

import itertools
import json
import random

import pytest

from pelton_tokenizer.limits import MAX_WRITTEN_OUT_CHARS
from tests.chat.templates import needs_trl

pytestmark = [pytest.mark.slow, needs_trl]

USER = {"role": "user", "content": "hi"}
TOOLS = [{"name": "get", "parameters": {"properties": {"text": {"type": "string"}}}}]
WITH_TOOLS = ["qwen3", "qwen3_5_think", "qwen3_coder", "llama3_2", "gemma4", "gemma4_v10", "gptoss"]
WITH_TOOLS += [
    "mistral_nemo",
    "mistral_medium_3_5",
    "smollm3",
]  # Nemo's turns alternate as Ministral's
KINDS = ["system", "user", "answer", "calls", "result", "empty user", "empty result"]


def message(kind, text):
    if kind == "calls":
        calls = [{"id": id, "name": "get", "arguments": json.dumps({"text": text})} for id in "ab"]
        return {"role": "assistant", "tool_calls": calls}
    role = {"answer": "assistant", "result": "tool"}.get(last := kind.split()[-1], last)
    id = {"tool_call_id": "b" if kind == "result" else "a"} if role == "tool" else {}
    return {"role": role, "content": "" if "empty" in kind else text, **id}


@pytest.mark.parametrize("name", [*WITH_TOOLS, "mistral_v2", "gemma3", "phi3", "llama3"])
def test_no_order_of_messages_is_refused_or_loses_one(model_of, name):
    choose = random.Random(0)
    shapes = [[kind] for kind in KINDS] + list(itertools.product(KINDS, repeat=2))
    shapes += [choose.choices(KINDS, k=choose.randint(3, 7)) for _ in range(60)]
    for shape, tools in itertools.product(shapes, [None, TOOLS] if name in WITH_TOOLS else [None]):
        history = [message(kind, f"W{at}W") for at, kind in enumerate(shape)]
        prompt = model_of(name).ask(history, tools=tools).prompt
        # Nemo's template has no place for text beside a call.
        unseen = ["empty", "answer"] if name == "mistral_nemo" and "calls" in shape else ["empty"]
        seen = [f"W{at}W" for at, kind in enumerate(shape) if kind.split()[0] not in unseen]
        assert all(text in prompt for text in seen), shape


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_mended_history_renders_the_same_on_the_next_turn(model_of, name):
    history, last = [USER, USER], ""
    for turn in range(3):
        results = [message("result", f"2nd of {turn}"), USER, message("result", f"1st of {turn}")]
        results[2]["tool_call_id"] = "a"
        history += [message("calls", "x"), *results]
        now = model_of(name).ask(history, tools=TOOLS)
        assert now.prompt.index(f"1st of {turn}") < now.prompt.index(f"2nd of {turn}")
        assert now.prompt.startswith(last)
        last = now.prompt.rpartition("hi")[0]  # what follows opens the reply


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_result_in_json_is_not_escaped_again(model_of, name):
    result = '{"lines": "a\\nb"}'
    history = [USER, message("calls", "x"), message("result", result)]
    assert result in model_of(name).ask(history, tools=TOOLS).prompt


def test_harmony_has_a_result_as_its_own_library_writes_it(model_of):
    history = [USER, message("calls", "x"), message("result", 'It said "no".\n')]
    expected = (
        '<|start|>functions.get to=assistant<|channel|>commentary<|message|>It said "no".\n<|end|>'
    )
    assert expected in model_of("gptoss").ask(history, tools=TOOLS).prompt


PLACE = {
    "type": "object",
    "properties": {"street": {"type": "string"}, "near": {"$ref": "#/$defs/Place"}},
}
COMPOSED = {
    "type": "object",
    "properties": {
        "home": {"$ref": "#/$defs/Place"},
        "stops": {"type": "array", "items": {"properties": {"minutes": {"type": "integer"}}}},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "unit": {"allOf": [{"$ref": "#/$defs/Unit"}], "description": "Of length"},
        "level": {"type": "integer", "enum": [404, 505], "default": 404},
        "either": {
            "oneOf": [{"type": "boolean"}, {"properties": {"inner": {"const": "deep"}}}],
            "default": True,
        },
        "anything": True,
    },
    "$defs": {"Place": PLACE, "Unit": {"type": "string", "enum": ["furlong"]}},
}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_model_sees_the_whole_schema(model_of, name):
    root = {"anyOf": [{"properties": {"byname": {"type": "string"}}}, {"$ref": "#/$defs/Place"}]}
    tools = [{"name": "get", "parameters": COMPOSED}]
    tools += [{"name": "find", "parameters": root | {"$defs": {"Place": PLACE}}}]
    prompt = model_of(name).ask(tools=tools).prompt
    for word in ("street", "near", "minutes", "furlong", "Of length", "505", "deep", "byname"):
        assert word in prompt
    assert (
        "null" in "".join(prompt.partition("limit")[2].split())[:80]
        or "May be null.\nlimit?: number" in prompt
    )
    if "gemma" in name:
        assert 'limit:{nullable:true,type:<|"|>INTEGER<|"|>}' in prompt
        assert 'street:{type:<|"|>STRING<|"|>}},type:<|"|>OBJECT<|"|>}' in prompt


def test_a_schema_is_written_out_only_within_the_limit(model_of):
    doubling = {
        f"d{n}": {
            "type": "object",
            "properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"},
        }
        for n in range(40)
    }
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": doubling}
    turn = model_of("gemma4").ask(tools=[{"name": "get", "parameters": schema}])
    assert len(turn.prompt) < MAX_WRITTEN_OUT_CHARS and turn.left_out == ("schema_parts",)
    assert model_of("gemma4").ask(tools=[{"name": "get", "parameters": COMPOSED}]).left_out == ()
