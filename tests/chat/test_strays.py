"""Models stray from their templates. What comes back is the call that was meant, or text."""

import json
import random
import re
from functools import cache

import pytest

from tests.chat.families import FAMILIES, GEMMA, HARMONY, NEXT, QUOTE, XML, as_gemma
from tests.replies import parts

STRING = {"type": "string"}
PROPERTIES = {
    "path": STRING,
    "text": STRING,
    "code": {"allOf": [{"$ref": "#/$defs/Code"}], "description": "A status"},
    "count": {"type": "integer"},
    "names": {"type": "array", "items": STRING},
    "flags": {"type": "object", "additionalProperties": {"type": "boolean"}},
}
TOOLS = [
    {"name": "write", "parameters": {"properties": PROPERTIES, "$defs": {"Code": STRING}}},
    {"name": "run", "parameters": {"properties": {"cmd": STRING}, "required": ["cmd"]}},
    {"name": "clock"},
]
LS = ("run", {"cmd": "ls"})
AB = ("write", {"path": "a", "text": "b"})
JSON_LS = '{"name": "run", "arguments": {"cmd": "ls"}}'
XML_LS = "<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>"
GEMMA_LS = f"{{cmd:{QUOTE}ls{QUOTE}}}"
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: FAMILIES[name].model(tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def turn_of(model_of):
    return cache(lambda name: model_of(name).ask(tools=TOOLS))


def typed(value):
    """To Python, 1 equals True and 1.0."""
    return json.dumps(value, sort_keys=True)


def in_tags(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def xml(body, name="write"):
    return in_tags(f"<function={name}>\n{body}\n</function>")


MEANT = [
    ("xml", xml("<parameter=path>\na\n<parameter=text>\nb\n</parameter>"), "", [AB]),
    ("xml", xml("<parameter=path>\na\n<parameter=text>\nb"), "", [AB]),
    ("xml", xml("<parameter=path>a<parameter=text>b</parameter>"), "", [AB]),
    ("xml", xml('<parameter name="path">a</parameter><parameter=text\nb\n</parameter>'), "", [AB]),
    ("xml", xml("</parameter>", "clock"), "", [("clock", {})]),
    ("xml", xml('{"cmd": "ls"}', "run"), "", [LS]),
    ("xml", in_tags(f"{XML_LS}\n{XML_LS}"), "", [LS, LS]),
    ("xml", in_tags(XML_LS.removesuffix("</function>")), "", [LS]),
    ("xml", in_tags("<function=run>\n<parameter=cmd>\nls"), "", [LS]),
    ("xml", in_tags(JSON_LS), "", [LS]),
    ("xml", f"I will look.\n\n{XML_LS}\n</tool_call>", "I will look.", [LS]),
    ("xml", f"{XML_LS}\n{XML_LS}", "", [LS, LS]),
    ("xml", f"Not `<function=run>`, but:{in_tags(XML_LS)}", "Not `<function=run>`, but:", [LS]),
    ("hermes", in_tags(XML_LS), "", [LS]),
    ("hermes", in_tags(f"```json\n{JSON_LS}\n```"), "", [LS]),
    ("hermes", in_tags(f"{{{JSON_LS}}}"), "", [LS]),
    ("hermes", in_tags(JSON_LS + "}"), "", [LS]),
    ("hermes", in_tags(JSON_LS[:-1]), "", [LS]),
    ("hermes", in_tags('{"name": "functions.run", "cmd": "ls",}'), "", [LS]),
    ("hermes", in_tags('{"name": "run", "arguments": "{\\"cmd\\": \\"ls\\"}"}'), "", [LS]),
    ("hermes", in_tags(JSON_LS.replace("ls", r"\d+")), "", [("run", {"cmd": r"\d+"})]),
    ("hermes", f"<tool_call>\n{JSON_LS}\n{in_tags(JSON_LS)}", "", [LS, LS]),
    ("hermes", f"<tools>\n{JSON_LS}\n</tools>", "", [LS]),
    ("hermes", JSON_LS, "", [LS]),
    ("hermes", f"So:\n{JSON_LS}\n</tool_call>", "So:", [LS]),
    ("hermes", f"The <tool_call> tag:{in_tags(JSON_LS)}", "The <tool_call> tag:", [LS]),
    ("hermes", f'A:\n{{"name": "app"}}\n{in_tags(JSON_LS)}', 'A:\n{"name": "app"}', [LS]),
    ("llama", f"Here is the call:\n\n{JSON_LS}", "Here is the call:", [LS]),
    ("llama", f"{JSON_LS}\nThis lists them.", "This lists them.", [LS]),
    ("llama", '<function=run>{"cmd": "ls"}</function>', "", [LS]),
    ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "ls"} That lists it.', "That lists it.", [LS]),
    ("mistral", '[TOOL_CALLS]run{"cmd": "ls"}[TOOL_CALLS]clock[ARGS]', "", [LS, ("clock", {})]),
    ("mistral", 'run[ARGS]{"cmd": "ls"}', "", [LS]),
    ("mistral", "[TOOL_CALLS] [{'name': 'run', 'arguments': {'cmd': 'ls'}}] Done.", "Done.", [LS]),
    ("gemma", f"<|tool_call>call:run(cmd:{QUOTE}ls{QUOTE})<tool_call|>", "", [LS]),
    ("gemma", "<|tool_call>call:write(path=\"a\", text='b')<tool_call|>", "", [AB]),
    ("gemma", f"<|tool_call>:run{GEMMA_LS}<tool_call|>", "", [LS]),
    ("gemma", f"So:\ncall:run{GEMMA_LS}<tool_call|>", "So:", [LS]),
    ("gemma", f"<|tool_call>call:run{{cmd:a, b{QUOTE}}}", "", [("run", {"cmd": "a, b"})]),
    ("harmony", '<|channel|>analysis to=run code<|message|>{"cmd": "ls"}', "", [LS]),
    (
        "harmony",
        '<|channel|>commentary <|constrain|>functions.run<|message|>{"cmd":"ls"}',
        "",
        [LS],
    ),
    ("harmony", ' to=functions.run<|channel|>commentary json{"cmd":"ls"}', "", [LS]),
    ("harmony", "The answer, with no header.", "The answer, with no header.", []),
    ("harmony", "<|channel|>final The answer.", "The answer.", []),
    ("harmony", "<|channel|>commentary<|end|><|channel|>final<|message|>Yes.", "Yes.", []),
]


@pytest.mark.parametrize(("name", "said", "text", "calls"), MEANT, ids=range(len(MEANT)))
def test_a_stray_that_can_mean_one_thing_is_read_as_that(turn_of, name, said, text, calls):
    assert parts(turn_of(name).read(said)) == ("", text, calls)


IN_DOUBT = [
    ("xml", f"It looks like this:\n```\n{XML_LS}\n```"),
    ("xml", XML_LS.replace("=run", "=other")),
    ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nhalf a fi"),
    ("xml", xml("<parameter=path>\na\n<parameter=other>\nb\n</parameter>")),
    ("xml", xml("<parameter=path>\na\n</parameter>\n<parameter=path>\nb\n</parameter>")),
    ("xml", f"<tool_call>\n<function=write>\n<parameter=text>\nSee:\n{in_tags(XML_LS)}"),
    ("xml", xml("<parameter=text>\na\n</parameter>\n</function>\n</tool_call>\nb\n</parameter>")),
    ("hermes", f"It looks like this:\n```json\n{JSON_LS}\n```"),
    ("hermes", JSON_LS.replace("run", "other")),
    ("hermes", in_tags('{"name": "write", "arguments": {"path": "a"}, "text": "b"}')),
    ("hermes", in_tags('{"name": "write", "arguments": {"flags": {"a": true, "count": 1}}')),
    ("hermes", in_tags(JSON_LS.replace("ls", r"C:\new\dir"))),
    ("hermes", in_tags(JSON_LS.replace('"ls"', '"a", "cmd": "b"'))),
    ("llama", '{"name": "run", "description": "Runs", "parameters": {"type": "object"}}'),
    ("llama", '{"name": "clock", "born": 1815}'),
    ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "echo "} twice"}'),
    ("mistral", '[TOOL_CALLS]write[ARGS]{"path": "a"}, "text": "b"}'),
    ("gemma", f"<|tool_call>call:run{{cmd:{QUOTE}ls}}<tool_call|>"),
    ("gemma", GEMMA.call("write", f"{{text:{QUOTE}See <|tool_call>call:run{{cmd:{QUOTE}}}")),
    ("gemma", "call:run is how it starts"),
    ("harmony", '<|channel|>commentary to=functions.run<|message|>{"cmd": "a"}, "b": 1}'),
]


@pytest.mark.parametrize(("name", "said"), IN_DOUBT, ids=range(len(IN_DOUBT)))
def test_a_call_in_doubt_is_text(turn_of, name, said):
    text = said.rpartition("<|message|>")[2]
    for control in FAMILIES[name].controls:
        text = text.replace(control, "")
    assert parts(turn_of(name).read(said)) == ("", text, [])


@every_family
def test_a_file_that_shows_calls_and_control_tokens_comes_whole(turn_of, name):
    family = FAMILIES[name]
    example = family.call("example", {"cmd": "ls"})
    for text in (example, f"See\n{example}\nand\n{example}\n<|other|> too", family.opening):
        call = ("write", {"text": text, "path": "a"})
        assert parts(turn_of(name).read(family.call(*call))) == ("", "", [call])
        # Gemma's grammar takes an example's quote for the string's end. IN_DOUBT has what follows.
        assert family is GEMMA or turn_of(name).allows(family.call(*call).replace("<|other|>", ""))


@every_family
def test_a_call_counts_in_thinking_only_if_the_turn_ends_on_it(turn_of, name):
    family, turn = FAMILIES[name], turn_of(name)
    (opening, closing), call = family.thought, family.call(*LS)
    assert parts(turn.read(f"{opening}Hm.{call}")) == ("Hm.", "", [LS])
    if family is not HARMONY:  # whose calls are messages of their own
        for rest in (closing, " No, wait."):
            reasoning, _, calls = parts(turn.read(f"{opening}Hm.{call}{rest}"))
            assert "ls" in reasoning and not calls
        assert not turn.read(f"{opening}Hm.{call}", cut=True).tool_calls
        assert parts(turn.read(f"{opening}{call} No: {family.call(*AB)}"))[2] == [AB]


@pytest.mark.parametrize("split", [True, False])
def test_a_thought_block_with_thinking_off_is_no_part_of_the_answer(model_of, split):
    turn = model_of("gemma").ask(reasoning_effort="none", split_reasoning=split)
    assert parts(turn.read("<|channel>thought\n<channel|>Yes.")) == ("", "Yes.", [])
    assert parts(turn.read("<|channel>thought\nHm.<channel|>Yes.")) == ("Hm.", "Yes.", [])


def test_no_call_of_a_strict_tool_is_taken_from_where_its_grammar_does_not_look(model_of):
    turn = model_of("xml").ask(tools=[TOOLS[0], TOOLS[1] | {"strict": True}])
    assert turn.allows(XML_LS) and not turn.read(XML_LS).tool_calls
    assert parts(turn.read(XML.call(*AB).removeprefix(XML.opening)))[2] == [AB]


def test_a_single_call_in_xml_ends_the_reply_when_the_next_one_opens(model_of):
    model = model_of("xml")
    reply = model.ask(tools=TOOLS, single_tool_call=True).read(XML.call(*LS) * 3)
    assert parts(reply)[2] == [LS] and reply.token_ids == model.spell(XML.call(*LS) + XML.opening)


REFERRED = {"$defs": {"a/b": STRING, "loop": {"allOf": [{"$ref": "#/$defs/loop"}, STRING]}}}
STRINGS = [
    {"allOf": [{"$ref": "#/$defs/a~1b"}]},
    {"$ref": "#/$defs/loop", "minLength": 1},
    {"anyOf": [{"oneOf": [{"const": "404"}, {"enum": ["1.10"]}]}, {"type": "null"}]},
    {"allOf": [{"type": ["string", "number"]}, {"type": ["string", "null"]}]},
    {"if": {"minLength": 3}, "then": STRING, "else": STRING},
    {"type": "STRING", "nullable": True},
    {"pattern": "^[0-9.]+$"},
]
ROOTS = [
    *({"properties": {"v": each}} for each in STRINGS),
    {"allOf": [{"properties": {"v": {"description": "d"}}}, {"properties": {"v": STRING}}]},
    {"additionalProperties": STRING},
    {"patternProperties": {"^v": STRING}},
    {
        "oneOf": [
            {"properties": {"kind": {"const": "count"}, "v": {"type": "number"}}},
            {"properties": {"kind": {"const": "name"}, "v": STRING}},
        ]
    },
]


@every_family
def test_a_string_is_one_however_the_schema_says_so(model_of, name):
    family = FAMILIES[name]
    for root in ROOTS:
        turn = model_of(name).ask(tools=[{"name": "f", "parameters": root | REFERRED}])
        for number in ("404", "1.10"):
            said = family.call("f", {"kind": "name", "v": 7}).replace("7", number)
            assert parts(turn.read(said))[2] == [("f", {"kind": "name", "v": number})], root


@every_family
def test_a_list_an_object_or_a_number_in_a_string_gets_its_type(turn_of, name):
    written = {"names": "['x', 1.50]", "flags": "{'on': True}", "count": "3", "text": "['x']"}
    meant = {"names": ["x", "1.50"], "flags": {"on": True}, "count": 3, "text": "['x']"}
    [(_, found)] = parts(turn_of(name).read(FAMILIES[name].call("write", written)))[2]
    assert typed(found) == typed(meant)


AWKWARD = ["ls", "404", "True", "a b", "\n", "'", '"', "\\", "{", "}", "}}", ",", ":", "é🌵", "<b>"]
AWKWARD += ["['x']", '{"a": 1}', "<parameter=", "</function>", "text:", "call:run", "\\n"]


def random_call(family, choose):
    def text():
        words = [*AWKWARD, family.call(*LS)]
        return "".join(choose.choices(words, k=choose.randint(0, 3)))

    values = {"path": text(), "text": text(), "code": "404", "count": choose.randint(-9, 9)}
    values |= {"names": [text(), text()], "flags": {"on": True, "off": False}}
    return "write", dict(choose.sample(sorted(values.items()), choose.randint(1, 4)))


def damaged(family, call, choose):
    """One way in which models stray, applied to the call's own tags and not to its values."""
    name, arguments = call
    masks = {key: f"@{key}@" if isinstance(v, str) else v for key, v in arguments.items()}
    masks |= {"names": ["@0@", "@1@"]} if "names" in masks else {}
    spell = choose.choice([family.spell] * 3 + [repr, as_gemma][: 1 + (family is GEMMA)])
    text = family.call(name, masks, family.spell if family is XML else spell)
    tags = (
        r"</?tool_call>|</parameter>\n|</function>|<\|[^>]+>|<tool_call\|>|\[[A-Z_]+\]|functions\."
    )
    tags += "" if family is XML else "|[{}]"  # there, a brace is part of a value
    tag = choose.choice(list(re.finditer(tags, text)))
    text = text[: tag.start()] + tag[0] * choose.choice([0, 0, 1, 2]) + text[tag.end() :]

    def restore(mask):
        key = mask[2]
        value = arguments["names"][int(key)] if key.isdigit() else arguments[key]
        return {'"': json.dumps(value), "'": repr(value)}.get(mask[1], value)

    return re.sub(r"""(["']?)@(\w+)@\1""", restore, text)


@every_family
def test_a_damaged_call_is_that_call_or_text_and_never_another(model_of, turn_of, name):
    family, choose, recovered = FAMILIES[name], random.Random(0), 0
    for _ in range(300):
        calls = [random_call(family, choose) for _ in range(choose.randint(1, 2))]
        cut = choose.random() < 0.2
        texts = [family.call(*c) if cut else damaged(family, c, choose) for c in calls]
        thought = choose.choice(["", "", family.thought[0], "Hm.".join(family.thought)])
        said = thought + family.between.join(texts) + choose.choice(["", "", "\nThat is all."])
        ids = model_of(name).spell(said)
        ids = ids[: choose.randrange(1, len(ids))] if cut else ids
        reasoning, text, found = parts(turn_of(name).read(ids, cut=cut))
        meant = iter(map(typed, calls))
        assert all(typed(call) in meant for call in found), (said, found)
        assert cut or len(found) == len(calls) or text or reasoning.strip("Hm."), said
        recovered += len(found) == len(calls)
    assert recovered > 50


@every_family
def test_once_it_opens_a_call_is_held_to_its_form_and_the_offered_names(model_of, turn_of, name):
    family, turn = FAMILIES[name], turn_of(name)
    free = {"any": ["thing", {"at": -1.5}, None], "text": f"a {family.thought[0]} é/"}
    escaped = family.call("run", free).replace("é/", r"\u00e9\/")
    final = "<|channel|>final<|message|>" if family is HARMONY else ""
    for said in (escaped, f'{final}{{"name": "Ada"}}', f"{family.thought[0]}Never closed"):
        assert turn.allows(said)
    assert turn.allows("Hm.".join(family.thought) + family.call(*LS))
    assert not turn.allows(family.call("runs", {"cmd": "ls"}))
    assert not turn.allows(family.call("run", "(cmd='ls')"))
    assert not turn.allows(family.call("run", family.spell({"cmd": "ls"})[1:]))
    assert not turn.allows(family.call(*LS).partition("ls")[0])
    assert model_of(name).ask(tools=TOOLS, allowed_token_ids=[5]).grammar is None


def test_harmony_may_think_twice_and_call_from_its_analysis(turn_of):
    call = '<|channel|>analysis to=functions.run code<|message|>{"cmd":"ls"}'
    said = f"<|channel|>analysis<|message|>a{NEXT}" * 2 + call
    assert turn_of("harmony").allows(said)
    assert parts(turn_of("harmony").read(said)) == ("aa", "", [LS])
