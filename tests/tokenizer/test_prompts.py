import json
from datetime import datetime

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from pelton.requests import chat_request, prompt_request
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_common.errors import CheckpointError, RequestError
from pelton_tokenizer.chat import template
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.fixtures import serve_scripted
from tests.server import SMOLLM
from tests.vocabularies import (
    CLOCK,
    END_ID,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    START_ID,
    WEATHER,
    byte_level_tokenizer,
    save_vocabulary,
    word_mark_tokenizer,
)

TOKENIZERS = {
    "byte level": byte_level_tokenizer,
    "word marks": word_mark_tokenizer,
    "metaspace": lambda: word_mark_tokenizer(metaspace=True),
}
TALK = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "one <b>two</b> & {{ three }} 🌵"},
    {"role": "assistant", "content": "skip me"},
    {"role": "user", "content": ""},
]


def chat_ids(builder, messages, **options):
    return builder.build(chat_request(messages, options)).ids


def rendered(builder, messages="hi", **options):
    return builder.vocabulary.decode(chat_ids(builder, messages, **options), keep_special=True)


def reference_ids(folder, messages, **options):
    reference = AutoTokenizer.from_pretrained(folder)
    return reference.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize("source", [HERMES_TEMPLATE, LLAMA_TEMPLATE], ids=["hermes", "llama"])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_chats_render_as_in_transformers(tmp_path, kind, source):
    folder = save_vocabulary(tmp_path, TOKENIZERS[kind](), chat_template=source)
    builder = PromptBuilder(folder)
    ours = chat_ids(builder, TALK, template_variables={"mood": "calm"})
    assert ours == reference_ids(folder, TALK, mood="calm")

    arguments = {"warm": True, "city": "Lima ☀"}
    call = {"id": "c1", "name": "weather", "arguments": json.dumps(arguments)}
    their_call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    ours, theirs = (
        [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "", "tool_calls": [made]},
            {"role": "tool", "content": "22", "tool_call_id": "c1"},
        ]
        for made in (call, their_call)
    )
    tools = [{"type": "function", "function": WEATHER}]
    assert chat_ids(builder, ours, tools=[WEATHER]) == reference_ids(folder, theirs, tools=tools)


@pytest.mark.slow
def test_a_real_template_renders_as_in_transformers():
    folder = find_checkpoint(SMOLLM, TOKENIZER_FILES)
    for messages in (TALK, TALK[1:]):
        assert chat_ids(PromptBuilder(folder), messages) == reference_ids(folder, messages)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_nothing_in_a_chat_becomes_a_control_token(tmp_path, kind, normalized):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.add_special_tokens([AddedToken("</s>", normalized=normalized)])
    builder = PromptBuilder(save_vocabulary(tmp_path, tokenizer))

    def ids_with(text):
        escaped = json.dumps({text: [text]}).replace("<", "\\u003c")
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [{"name": text, "arguments": escaped}]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        tools = [{"name": "f", "description": text, "parameters": escaped}]
        return chat_ids(builder, messages, tools=tools)

    text = "what does </s> mean? <s></s></s><</s>/s>"
    plain, marked = ids_with("hi"), ids_with(text)
    assert [id for id in marked if id <= END_ID] == [id for id in plain if id <= END_ID]
    assert builder.vocabulary.decode(marked, keep_special=False).count(text) == 9
    assert builder.build(prompt_request("one</s>", {})).ids[-1] == END_ID


@pytest.mark.parametrize("marker", ["'<|user|>'", "'<|' + m.role + '|>'"])
def test_role_markers_stay_text_even_if_they_are_not_special(tmp_path, marker):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<think>", "<b>"])
    source = "{% for m in messages %}{{ " + marker + " + m.content }}{% endfor %}<think>"
    folder = save_vocabulary(tmp_path, tokenizer, chat_template=source)
    builder, role = PromptBuilder(folder), tokenizer.token_to_id("<|user|>")
    assert chat_ids(builder, "a <|user|> b").count(role) == 1
    assert rendered(builder, "a <|user|> b") == "<|user|>a <|user|> b<think>"
    assert builder.build(prompt_request("<|user|>", {})).ids == [START_ID, role]
    others = [{"role": "user", "content": "<think> <b>"}]
    assert chat_ids(builder, others) == reference_ids(folder, others)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("null", {}), (" ", {}), ('{"a": "b', {"unparsed": '{"a": "b'}), ("[1]", {"unparsed": "[1]"})],
)
def test_a_chat_goes_on_after_a_call_whose_arguments_are_no_object(
    vocabulary_folder, arguments, shown
):
    call = {"name": "f", "arguments": arguments}
    text = rendered(PromptBuilder(vocabulary_folder), [{"role": "assistant", "tool_calls": [call]}])
    assert json.dumps(call | {"arguments": shown}) in text


def test_control_text_gets_the_ids_of_plain_text(tmp_path):
    folder = save_vocabulary(tmp_path, chat_template="{{ messages[0].content }}")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.encode_special_tokens = True
    text = "what does </s> mean?"
    expected = reference.encode(text, add_special_tokens=False).ids
    assert chat_ids(PromptBuilder(folder), text) == expected


def test_the_template_file_wins_and_the_flag_wins_over_it(tmp_path):
    for in_config in (None, "B"):
        folder = save_vocabulary(tmp_path, chat_template=in_config)
        (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\nA\r\n")
        assert rendered(PromptBuilder(folder)) == "A\nA"
    (tmp_path / "mine").write_text("C")
    assert rendered(PromptBuilder(folder, str(tmp_path / "mine"))) == "C"


def test_named_templates_are_chosen_by_whether_there_are_tools(tmp_path):
    named = [
        {"name": "tool_use", "template": HERMES_TEMPLATE},
        {"name": "default", "template": "D"},
    ]
    builder = PromptBuilder(save_vocabulary(tmp_path, chat_template=named))
    assert rendered(builder) == "D"
    assert '"name": "clock"' in rendered(builder, tools=[CLOCK])


def test_a_tool_template_may_be_a_file_of_its_own(tmp_path):
    folder = save_vocabulary(tmp_path, chat_template=None)
    (folder / "chat_template.jinja").write_text("D")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(HERMES_TEMPLATE)
    builder, tools = PromptBuilder(folder), [{"type": "function", "function": WEATHER}]
    assert rendered(builder) == "D"
    assert chat_ids(builder, TALK, tools=[WEATHER]) == reference_ids(folder, TALK, tools=tools)


def test_templates_know_the_date(tmp_path, monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 3, 9)

    monkeypatch.setattr(template, "datetime", Clock)
    folder = save_vocabulary(tmp_path, chat_template="{{ strftime_now('%d.%m.%Y') }}")
    assert rendered(PromptBuilder(folder)) == "09.03.2031"
    assert rendered(PromptBuilder(folder, day=datetime(2020, 2, 29).date())) == "29.02.2020"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "no chat template.*--chat-template"),
        ("{{ messages[0].content }}", {"tools": [CLOCK]}, "tools cannot be used.*--chat-template"),
        ("{{ tools }}<tool_call><function=f>", {"tools": [CLOCK]}, "tools cannot be used"),
        ("{{ raise_exception('Not today') }}", {}, "Not today"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        (HERMES_TEMPLATE, {"tools": [CLOCK, CLOCK]}, r"tools\[1\].name.*unique"),
        (HERMES_TEMPLATE, {"tools": [{"name": 'a"b'}]}, r"tools\[0\].name"),
        (HERMES_TEMPLATE, {"tools": [CLOCK | {"parameters": "{"}]}, "parameters is not valid"),
        (HERMES_TEMPLATE, {"tools": [CLOCK], "tool_choice": "nope"}, "'nope' is not among"),
        (HERMES_TEMPLATE, {"tool_choice": "required"}, "tools is empty"),
        (HERMES_TEMPLATE, {"tools": [CLOCK], "tool_choice": "clock", "regex": "a"}, "regex cannot"),
        (HERMES_TEMPLATE, {"template_variables": '{"a":' * 65 + "1" + "}" * 65}, "limit of 64"),
        (HERMES_TEMPLATE, {"template_variables": "[" * 100_000}, "limit of 64"),
        ("{{ a }}", {"template_variables": r'{"a": "\ud800"}'}, "surrogate"),
    ],
    ids=range(15),
)
def test_a_chat_that_cannot_be_rendered_is_refused(tmp_path, source, options, message):
    builder = PromptBuilder(save_vocabulary(tmp_path, chat_template=source))
    with pytest.raises(RequestError, match=message):
        chat_ids(builder, "hi", **options)
    assert builder.build(prompt_request("", {})).ids == [START_ID]


def test_tokenizers_load_as_people_have_them(tmp_path, vocabulary_folder):
    tokenizer = byte_level_tokenizer()
    tokenizer.enable_padding(length=200)
    tokenizer.enable_truncation(3)
    blobs = save_vocabulary(
        tmp_path / "blobs", tokenizer, bos_token={"content": "<s>"}, eos_token=None
    )
    (blobs / "special_tokens_map.json").write_text('{\n"eos_token": {"content": "</s>"}\n}')
    (tmp_path / "links").mkdir()
    for file in blobs.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
        (tmp_path / "links" / file.name).symlink_to(file)
    builder = PromptBuilder(tmp_path / "links")
    assert chat_ids(builder, TALK) == reference_ids(vocabulary_folder, TALK)
    assert builder.vocabulary.text_bytes([511]) == b""  # more embedding rows than tokens


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "missing"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\noid x\n", "git lfs pull"),
        ("tokenizer.json", '{"version": "1.0", "added', "truncated"),
        ("tokenizer.json", "", "truncated"),
        ("tokenizer_config.json", "{", "not valid JSON"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template must be"),
        ("chat_template.jinja", "a\n{% if %}", "line 2"),
    ],
)
def test_a_broken_file_gets_one_line_that_names_it(tmp_path, name, content, message):
    path = save_vocabulary(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CheckpointError, match=message) as caught:
        PromptBuilder(tmp_path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_a_prompt_is_refused_exactly_when_it_passes_the_context(vocabulary_folder):
    builder = PromptBuilder(vocabulary_folder)
    dense = "</tool_call>" * 999  # many characters to a token, so it is counted first
    scoring = prompt_request(dense, {"max_tokens": 0})
    assert len(builder.build(scoring, context=1000).ids) == 1000
    with pytest.raises(RequestError, match=r"1000 tokens.*the context is 999"):
        builder.build(scoring, context=999)
    with pytest.raises(RequestError, match="no room for output"):
        builder.build(prompt_request(dense, {}), context=1000)
    with pytest.raises(RequestError, match="more than 1000 tokens"):
        builder.build(prompt_request("word " * 600_000, {}), context=1000)


@pytest.mark.slow
def test_a_server_can_fix_its_templates_date(tmp_path):
    folder = save_vocabulary(tmp_path, chat_template="{{ strftime_now('%d %b %Y %H:%M') }}")
    with (
        serve_scripted(folder, "--template-date", "2020-02-29") as server,
        server.client() as client,
    ):
        ids = client.tokenize([{"role": "user", "content": "hi"}])
        assert client.detokenize(ids) == "29 Feb 2020 00:00"
