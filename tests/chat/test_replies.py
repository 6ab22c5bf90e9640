"""How a reply is split and held, on small templates. test_templates.py has the real ones."""

import json
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from pelton.v1.common_pb2 import FinishReason
from pelton_common.errors import RequestError
from tests.replies import Model, parts
from tests.vocabularies import (
    CLOCK,
    LLAMA_TEMPLATE,
    THINKING_TEMPLATE,
    WEATHER,
    byte_level_tokenizer,
    save_vocabulary,
    thinking_tokenizer,
    word_mark_tokenizer,
)

F = [{"name": "f"}]
OSLO = '{"city": "Oslo", "warm": false}'
ARGUMENTS = [
    {"n": 3},
    {},
    {"s": "}é", "o": {"k": [1]}},
    {"s": '</tool_call> \\" <tool_call>'},
    {"half": "\ud83c"},
]
LISTED_CALLS = """\
{{ tools }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [\
{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}\
{{ c.function | tojson }} {{ c.id }}{% endfor %}]{% endif %}{{ m.tool_call_id }}{% endfor %}"""


def call(name="f", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def model_of(folder, template, tokenizer=None):
    return Model(save_vocabulary(folder, tokenizer or thinking_tokenizer(), chat_template=template))


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("hermes"), THINKING_TEMPLATE)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|python_tag|>"])
    return model_of(tmp_path_factory.mktemp("llama"), LLAMA_TEMPLATE, tokenizer)


def read(model, said, **options):
    """The same whether the markers come as their tokens or letter by letter."""
    turn = model.ask(**options)
    found = parts(turn.read(said))
    assert parts(turn.read([id for letter in said for id in model.spell(letter)])) == found
    return found


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_hermes_calls_are_taken_out_of_the_text(hermes, arguments):
    made = call(arguments=json.dumps(arguments))
    calls = [("f", arguments)] * 2
    assert read(hermes, f"a < b {made}\n{made}\n done", tools=F) == ("", "a < b done", calls)
    assert read(hermes, f"\n{made}\n{made}\n", tools=F) == ("", "", calls)


def test_a_hermes_call_needs_no_closing_tag_at_the_end(hermes):
    assert read(hermes, '<tool_call>{"name": "f"}', tools=F) == ("", "", [("f", {})])


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_llama_reply_that_names_a_tool_is_a_call(llama, arguments):
    for shape in (
        {"parameters": arguments, "name": "f"},
        {"type": "function", "function": "f", "parameters": arguments},
        {"type": "function", "function": {"name": "f", "parameters": arguments}},
        {"type": "function", "function": {"name": "f"}, "parameters": arguments},
    ):
        made = json.dumps(shape)
        assert read(llama, f"\n{made}; {made}", tools=F) == ("", "", [("f", arguments)] * 2)
        assert parts(llama.ask(tools=F).read(f"<|python_tag|>{made}"))[2] == [("f", arguments)]


@pytest.mark.parametrize(
    "text",
    [
        "plain {text} <tool",
        "<thin",
        "\n a <think>b</think> c \n",
        '{"name": "Ada", "born": 1815}',
        '{"name": "f", "parameters": {"a": ',
        '<tool_call>{"name": "f", "arguments": {"a": "b',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call> after',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "\\ud800"}</tool_call>',
        "<tool_call></tool_call>",
        "  ",
    ],
)
def test_what_is_no_call_stays_text(hermes, llama, text):
    assert read(hermes, text, tools=F) == read(llama, text, tools=F) == ("", text, [])


@pytest.mark.parametrize("single", [False, True])
def test_a_reply_with_calls_ends_as_tool_calls(hermes, single):
    whole = hermes.ask(tools=F, single_tool_call=single).read(call() * 2)
    assert len({each.id for each in whole.tool_calls}) == (1 if single else 2)
    assert whole.end.reason == FinishReason.FINISH_REASON_TOOL_CALLS
    assert whole.token_ids == hermes.spell(call() if single else call() * 2 + "</s>")


def test_nothing_in_reasoning_is_a_call_or_a_stop(hermes):
    thought = f"Maybe {call()}.\n\nNo: STOP."
    said = f"<think>\n{thought}\n</think>\n\n  Yes. STOP and more"
    assert read(hermes, said, tools=F, stop=[" STOP", ">\nX"]) == (thought, "  Yes.", [])
    assert read(hermes, said, tools=F, split_reasoning=False) == ("", said, [])
    assert read(hermes, f"<think>{call()} and", tools=F) == (f"{call()} and", "", [])


def test_a_prompt_may_have_opened_the_thinking_or_closed_it(tmp_path, hermes):
    opened = model_of(tmp_path, THINKING_TEMPLATE + "<think>\n")
    said = f"{call()}\n</think>\n\nb"
    assert read(opened, said, tools=F) == read(opened, "<think>" + said) == (call(), "b", [])
    assert read(opened, said, tools=F, split_reasoning=False) == ("", said, [])
    assert read(hermes, "<think>a", reasoning_effort="none") == ("", "<think>a", [])

    brief = opened.ask(reasoning_budget=2)
    assert brief.allows("ab</think>c") and not brief.allows("abc</think>")
    unsplit = opened.ask(regex="yes", split_reasoning=False)
    assert parts(unsplit.read(unsplit.walk(0))) == ("", "yes", [])


def test_a_model_with_no_switch_has_its_thinking_closed_at_once(tmp_path):
    turn = model_of(tmp_path, "{{ messages }}<think>").ask(reasoning_effort="none")
    assert turn.allows("</think>a") and not turn.allows("a</think>a")


@pytest.mark.parametrize("constraint", [{"regex": "a/[0-9]"}, {"lark_grammar": 'start: "a/1"'}])
def test_a_constraint_holds_the_answer_and_not_the_thinking(hermes, constraint):
    turn = hermes.ask(**constraint)
    assert turn.allows(f"<think>b {call()}</think>\n\na/1") and turn.allows("a/1")
    assert not turn.allows("<think>b</think>b") and not turn.allows("<think>b")
    assert hermes.ask(reasoning_effort="none", **constraint).grammar is None
    assert hermes.ask(split_reasoning=False, **constraint).grammar is None


def test_a_budget_closes_the_thinking_and_leaves_the_answer_free(hermes):
    turn = hermes.ask(reasoning_budget=3)
    assert turn.allows("<think>xyz</think>any 🌵 answer") and turn.allows("no thought")
    assert not turn.allows("<think>xyzx</think>a")
    assert hermes.ask(reasoning_budget=2**24 - 1).allows("<think>xyzx</think>a")
    assert hermes.ask(reasoning_budget=2**32 - 1).grammar is None
    assert hermes.ask(reasoning_budget=3, max_tokens=3).grammar is None


def test_markers_need_no_tokens_of_their_own_except_for_a_budget(tmp_path):
    model = model_of(tmp_path, THINKING_TEMPLATE, word_mark_tokenizer(metaspace=True))
    model.spell = lambda text: [3 + byte for byte in text.encode()]
    turn = model.ask(tools=[WEATHER | {"strict": True}])
    said = f"<think>a</think>b {call('weather', OSLO)}"
    assert turn.allows(said) and not turn.allows(f"b {call('weather')}")
    assert parts(turn.read(said)) == ("a", "b", [("weather", json.loads(OSLO))])
    with pytest.raises(RequestError, match="budget needs </think> to be a token"):
        model.ask(reasoning_budget=5)


def test_a_strict_tool_is_held_once_its_call_opens(hermes):
    turn = hermes.ask(tools=[WEATHER | {"strict": True}, CLOCK])
    assert turn.allows("Any text.") and turn.allows(f"<think>{call('weather')}</think>No.")
    assert turn.allows(f"So: {call('weather', OSLO)} and {call('clock', OSLO)}!")
    assert not turn.allows(call("weather")) and not turn.allows(call("other"))
    unheld = [id for letter in call("weather") for id in hermes.spell(letter)]
    assert parts(turn.read(unheld)) == ("", call("weather"), [])


def test_only_allowed_tools_can_be_called_though_all_are_shown(hermes):
    turn = hermes.ask(tools=[WEATHER, CLOCK], allowed_tools=["clock"])
    assert turn.ids == hermes.ask(tools=[WEATHER, CLOCK]).ids
    assert turn.allows(call("clock")) and not turn.allows(call("weather", OSLO))


def test_with_tools_and_a_schema_a_reply_is_a_call_or_fits(hermes, llama):
    schema = {"type": "object", "properties": {"name": {"enum": ["Ada"]}}, "required": ["name"]}
    for model, made in ((hermes, call()), (llama, '{"name": "f", "parameters": {}}')):
        turn = model.ask(tools=F, json_schema=schema)
        assert turn.allows(made) and parts(turn.read(made)) == ("", "", [("f", {})])
        assert turn.allows('{"name": "Ada"}') and turn.read('{"name": "Ada"}').text
        assert not turn.allows("Ada") and not turn.allows('{"name": "Bo"}')
        forced = model.ask(tools=F, json_schema=schema, tool_choice="required")
        assert forced.allows(made) and not forced.allows('{"name": "Ada"}')


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("kind", "good", "keyword"),
    [
        (set[int], [1], "uniqueItems"),
        (Path, "a", "format"),
        (Decimal, "1.5", "look-around"),
        (dict[Literal["a"], int], {"a": 1}, "propertyNames"),
        (Annotated[int | float, Field(json_schema_extra={"oneOf": [{}, {}]})], 1, "oneOf"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, None),
        (tuple[date, int], ["2031-03-09", 1], None),
    ],
)
def test_pydantic_schemas_compile_and_a_strict_refusal_names_the_cause(hermes, kind, good, keyword):
    schema = type("Arguments", (BaseModel,), {"__annotations__": {"x": kind}}).model_json_schema()
    if kind is Decimal:  # as most versions of pydantic write it
        schema["properties"]["x"]["anyOf"][1]["pattern"] = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
    tool = {"name": "f", "parameters": schema}
    turn = hermes.ask(tools=[WEATHER, tool | {"strict": not keyword}], tool_choice="required")
    assert turn.allows(call(arguments=json.dumps({"x": good})))
    assert not turn.allows(call(arguments='{"x": true}'))
    if keyword:
        turn = hermes.ask(tools=[WEATHER, tool | {"strict": True}, CLOCK], tool_choice="required")
        message = turn.grammar.explain(RequestError(turn.refusal())).message
        assert message.startswith("tool f cannot be used") and keyword in message


def test_a_message_is_continued_in_its_answer_or_its_thinking(hermes):
    def continued(**last):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", **last}]
        return hermes.ask(messages, continue_final_message=True)

    turn = continued(content="It is ", reasoning="a")
    assert turn.prompt.endswith("assistant: <think>a</think>It is ")
    assert parts(turn.read("\n<think>")) == ("", "\n<think>", [])
    for turn in (continued(reasoning="Let"), continued(content="<think>\nLet")):
        assert turn.prompt.endswith("assistant: <think>\nLet")
        assert parts(turn.read(" me</think>b")) == (" me", "b", [])
    assert continued(content="<think></think>").prompt.endswith("<think>\n\n</think>\n\n")
    assert continued().ids == hermes.ask().ids
    with pytest.raises(RequestError, match="without tool calls"):
        continued(tool_calls=[{"name": "f"}])


def test_older_mistral_templates_get_ids_of_nine_characters_and_a_list_of_calls(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    model = model_of(tmp_path, LISTED_CALLS, tokenizer)
    said = '[TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]'
    assert model.ask(tools=F, tool_choice="required").allows(said)
    calls = model.ask(tools=F).read(said).tool_calls
    results = [{"role": "tool", "tool_call_id": each.id, "content": " "} for each in calls]
    prompt = model.ask([{"role": "assistant", "tool_calls": calls}, *results], tools=F).prompt
    first, second = prompt.split()[-2:]
    assert first != second and prompt.count(first) == prompt.count(second) == 2
