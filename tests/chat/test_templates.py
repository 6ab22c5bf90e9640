"""Real chat templates, each its own oracle: what it renders for a message must read as that."""

import json
import re

import jinja2
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from pelton_common.errors import RequestError
from tests.calls import chat
from tests.chat.templates import SOURCES, needs_trl
from tests.fixtures import serve_scripted
from tests.replies import parts
from tests.server import GRANITE
from tests.vocabularies import END_ID

pytestmark = [pytest.mark.slow, needs_trl]

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
# What a turn can hold: reasoning, text beside calls, and how many calls.
NAMED = {
    "qwen2_5": (False, True, 3),
    "qwen3": (True, True, 3),
    "qwen3_thinking_2507": (True, True, 3),
    GRANITE: (False, True, 3),
    SMOLLM3: (True, True, 3),
    "qwen3_5_think": (True, True, 3),
    "qwen3_6": (True, True, 3),
    "qwen3_8": (True, True, 3),
    "qwen3_coder": (False, True, 3),
    "llama3_1": (False, False, 1),
    "llama3_2": (False, False, 1),
    "mistral_medium_3_5": (True, True, 3),
    "gemma4": (True, True, 3),
    "gptoss": (True, False, 1),
}
ONE_FOR_EACH_PARSER = ["qwen3", "qwen3_6", "llama3_2", "mistral_medium_3_5", "gemma4", "gptoss"]
TURN_END = re.compile(
    r"<\|(im_end|eot_id|end_of_text|return|call)\|>|</s>|<turn\|>|<\|tool_response>|\Z"
)
USER = {"role": "user", "content": "hi"}

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": -99, "maximum": 99},
        "flag": {"type": "boolean"},
        "ratio": {"type": "number"},
        "items": {"type": "array", "items": {"type": "string"}},
        "place": {"$ref": "#/$defs/Place"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"name": {"type": "string"}, "near": {"$ref": "#/$defs/Place"}},
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [{"name": name, "description": "d", "parameters": SCHEMA} for name in ("get", "get.it")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

awkward = st.sampled_from(["1234", "true", "None", '"a"', "{a:1}", "[1]", "\\n", "a\n\nb", "<b>"])
words = st.lists(awkward | st.text('ab <>{}[]",:\\\n\té🌵', max_size=8), max_size=3).map("".join)
prose = words.map(lambda text: f"A{text}Z")  # templates trim a message's ends
arguments = st.fixed_dictionaries(
    {"text": words},
    optional={
        "count": st.integers(-99, 99),
        "flag": st.booleans(),
        "ratio": st.floats(-1e9, 1e9),
        "items": st.lists(words, max_size=2),
        "place": st.fixed_dictionaries({"name": words}, optional={"near": st.just({})}),
        "limit": st.none() | st.integers(0, 9),
    },
)
calls = st.tuples(st.sampled_from(["get", "get.it"]), arguments)


def render(source, messages, tools=TOOLS, prompting=False):
    [text], _ = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=source,
        add_generation_prompt=prompting,
        bos_token="<s>",
        eos_token="</s>",
    )
    return text


def spoken(name, reasoning, text, made, tools=TOOLS):
    """What a model writes for this message, by transformers and the template alone."""
    # SmolLM3's templates render neither reasoning nor calls, which it writes as Qwen3 does.
    name = "qwen3" if "smollm3" in name.lower() else name
    source = SOURCES["qwen2_5" if name == GRANITE else name]
    message = {"role": "assistant", "content": text}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if made:
        functions = [{"name": name, "arguments": values} for name, values in made]
        message["tool_calls"] = [{"type": "function", "function": each} for each in functions]
    prompt, whole = render(source, [USER], tools, True), render(source, [USER, message], tools)
    if not whole.startswith(prompt):
        return None
    said = whole.removeprefix(prompt)
    return said[: TURN_END.search(said).start()]


def as_parts(message):
    made = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(each["name"], json.loads(each["arguments"])) for each in made]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def typed(value):
    """To Python, 1 equals True and 1.0."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("name", NAMED)
def test_a_rendered_message_comes_back_with_its_types(model_of, folder_of, name):
    thinks, text_beside_calls, most_calls = NAMED[name]
    folder, model = folder_of(name), model_of(name)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    with serve_scripted(folder, vocab_size=size) as server:

        @settings(max_examples=20, derandomize=True, deadline=None, database=None)
        @given(prose, prose | st.just(""), st.lists(calls, max_size=most_calls), st.integers(1, 9))
        def check(reasoning, text, made, per_step):
            reasoning *= thinks and (name != "gemma4" or bool(made))  # it renders no other
            text = text * text_beside_calls if made else text or "A"
            ids = [*model.spell(spoken(name, reasoning, text, made)), END_ID]
            script = server.engine.script(ids, per_step=per_step)
            reply = chat(server, tools=TOOLS, cache_salt=script.salt).json
            assert typed(as_parts(reply["choices"][0]["message"])) == typed((reasoning, text, made))
            assert typed(parts(model.ask(tools=TOOLS).read(ids[:-1]))) == typed(
                (reasoning, text, made)
            )

        check()


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - NAMED.keys()))
def test_any_other_template_is_read_rightly_or_refused(model_of, name):
    model = model_of(name)
    made = [("get", {"text": "1234", "count": 5})]
    for tools, expected in ((None, ("Because", "Answer", [])), (TOOLS, ("Because", "", made))):
        try:
            turn = model.ask(tools=tools)
        except RequestError as error:
            assert re.search("form that pelton|template refuses", error.message)
            continue
        try:
            said = spoken(name, *expected, tools)
        except jinja2.TemplateError:  # it takes no plain text
            continue
        if said is None:  # its history differs from its prompt, so put the turn together
            opened = turn.prompt.rstrip().endswith("<think>")
            said = "Because\n</think>\n\n" * opened + expected[1]
            expected = (*expected[:2], [])
        # Whatever of the message was said comes back in its own place.
        reasoning, text, calls = parts(turn.read(said))
        assert (reasoning, calls) == (expected[0] * ("Because" in said), expected[2])
        assert expected[1] * (expected[1] in said) in text and "Because" not in text
        assert not tools or not text.strip()


@pytest.mark.parametrize("name", NAMED)
def test_each_turn_of_a_tool_loop_extends_the_last_and_keeps_what_was_returned(model_of, name):
    model, history = model_of(name), [{"role": "system", "content": "Rules."}, USER]
    last = model.ask(history, tools=TOOLS).ids
    for turn in range(10):
        ids = [f"call_{turn}_{index}" for index in range(2)]
        made = [{"id": id, "name": "get", "arguments": f'{{"text": "of {id}"}}'} for id in ids]
        history.append(
            {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": made}
        )
        history += [
            {"role": "tool", "tool_call_id": id, "content": f"for {id}"} for id in ids[::-1]
        ]
        now = model.ask(history, tools=TOOLS)
        assert now.ids[: len(last) - 1] == last[:-1]
        assert all(f"of {id}" in now.prompt and f"for {id}" in now.prompt for id in ids)
        assert now.prompt.count("Hm.") == (turn + 1) * (NAMED[name][0] and name != SMOLLM3)
        last = now.ids
    history += [{"role": "assistant"}, {"role": "system", "content": "Late."}, USER]
    prompt = model.ask(history, tools=TOOLS).prompt
    assert prompt.index("Rules.") < prompt.index("for call_9_1") < prompt.index("Late.")


@pytest.mark.parametrize("name", ONE_FOR_EACH_PARSER)
def test_a_grammar_allows_what_the_template_writes_and_only_calls_that_fit(model_of, name):
    model = model_of(name)
    values = {"text": 'a "b"\n', "count": 3, "items": ["c"], "place": {"near": {"name": "d"}}}
    properties = SCHEMA["properties"] | {
        "ratio": {"enum": [0.5, "half", None]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "unit": {"enum": ["m", "mm", "true"]},
        "odd key": {"type": ["string", "null"]},
    }
    schema = SCHEMA | {"properties": properties, "required": ["text", "count"]}
    tools = [function | {"parameters": schema, "strict": True} for function in FUNCTIONS]
    auto, forced = model.ask(tools=tools), model.ask(tools=tools, tool_choice="get")

    def said(*message):  # the model writes Harmony's arguments more tightly than its template
        text = spoken(name, *message)
        return re.sub(r'(?<=[:,]) (?=["{[\d])', "", text) if name == "gptoss" else text

    assert auto.allows(said("Hm.", "Any text.", [])) and not forced.allows(said("Hm.", "No.", []))
    for turn in (auto, forced):
        assert turn.allows(said("Hm.", "", [("get", values)]))
        assert not turn.allows(said("Hm.", "", [("get", values | {"count": 100})]))
    for seed in range(12):
        _, text, made = parts(forced.read(forced.walk(seed)))
        assert (text, [called for called, _ in made]) == ("", ["get"])
        jsonschema.validate(made[0][1], schema)

    free = model.ask(tools=[*FUNCTIONS, {"name": "other", "strict": True}])
    assert free.allows(said("Hm.", "", [("get.it", {"any": ["thing"]})]))
    both = model.ask(tools=tools, json_schema={"enum": [{"a": 1}]}, reasoning_budget=9)
    assert both.allows(spoken(name, "Hm.", '{"a": 1}', []))
    assert both.allows(said("Hm.", "", [("get", values)]))
    assert not both.allows(said("Hm.", "No.", []))
    assert both.allows(said("Hm." * 9, "", [("get", values)])) != NAMED[name][0]


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4"])
def test_a_small_schema_cannot_make_a_huge_grammar(model_of, name):
    properties = {f"p{index}": {"$ref": "#"} for index in range(3000)}
    tool = {"name": "get", "parameters": {"type": "object", "properties": properties}}
    with pytest.raises(RequestError, match=r"size, with tool get.*limit"):
        model_of(name).ask(tools=[tool], tool_choice="get")


PATCH = r"""
start: "*** Begin" LF line+ "*** End" LF?  // a comment, with "quotes"
line: ("+" | "-") /(.+)/ LF -> change
%import common.LF
"""
NESTED = 'start: "(" start ")" | WORD\nWORD: /["a-c\\\\]+/'


@pytest.mark.parametrize("name", ONE_FOR_EACH_PARSER)
@pytest.mark.parametrize(
    ("grammar", "good", "pattern"),
    [
        (PATCH, '*** Begin\n+a "b"\\n\n-\tc\n*** End', r"\*\*\* Begin\n([+-].+\n)+\*\*\* End\n?"),
        (NESTED, '(("a\\))', r'\(*["a-c\\]+\)*'),
    ],
    ids=["regular", "recursive"],
)
def test_a_tools_free_form_input_follows_its_grammar(model_of, name, grammar, good, pattern):
    turn = model_of(name).ask(tools=[{"name": "get", "input_grammar": grammar}], tool_choice="get")
    for text in (good, "other"):
        said = spoken(name, "Hm.", "", [("get", {"input": text})])
        said = said.replace('"input": ', '"input":') if name == "gptoss" else said
        assert turn.allows(said) == (text == good)
        assert parts(turn.read(said))[2] == [("get", {"input": text})]
    for seed in range(3 * (grammar is NESTED)):
        [(_, found)] = parts(turn.read(turn.walk(seed)))[2]
        assert re.fullmatch(pattern, found["input"])


@pytest.mark.parametrize(
    ("name", "effort", "sign"),
    [
        ("qwen3", "none", "<think>\n\n</think>\n\n"),
        (SMOLLM3, "none", "/no_think"),
        ("qwen3_8", "minimal", "effort is set to low"),
        ("qwen3_8", "high", "effort is set to xhigh"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "auto", '"reasoning_effort": "high"'),
        ("gemma4", "low", "<|think|>"),
        ("gptoss", "max", "Reasoning: high"),
    ],
)
def test_an_effort_becomes_what_the_template_understands(model_of, name, effort, sign):
    turn = model_of(name).ask(reasoning_effort=effort)
    assert sign in turn.prompt and turn.grammar is None


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_PARSER, "qwen3_8", SMOLLM3])
def test_a_last_message_is_continued_and_unsplit_thinking_goes_back_as_reasoning(model_of, name):
    model = model_of(name)
    turn = model.ask([USER, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert turn.prompt.endswith("It is") and parts(turn.read(" {so}")) == ("", " {so}", [])

    made = [("get", {"text": "a"})]
    said = spoken(name, "Hm.", "", made)
    prompts = set()
    for split in (True, False):
        reply = model.ask(tools=TOOLS, split_reasoning=split).read(said)
        assert ("Hm." in reply.text) == (NAMED[name][0] and not split) and parts(reply)[2] == made
        reply.tool_calls[0].id = "a"
        message = {
            "content": reply.text,
            "reasoning": reply.reasoning,
            "tool_calls": reply.tool_calls,
        }
        history = [USER, {"role": "assistant", **message}, {"role": "tool", "tool_call_id": "a"}]
        prompts.add(model.ask(history, tools=TOOLS).prompt)
    assert len(prompts) == 1 or name == SMOLLM3  # whose template takes it only in the text


def test_harmony_is_read_as_the_model_writes_it(model_of):
    said = (
        "<|channel|>analysis<|message|>to=functions.get<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>First this.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"text":"a"}'
    )
    turn = model_of("gptoss").ask(tools=[FUNCTIONS[0] | {"strict": True}])
    assert turn.allows(said)
    assert parts(turn.read(said)) == ("to=functions.get", "First this.", [("get", {"text": "a"})])
