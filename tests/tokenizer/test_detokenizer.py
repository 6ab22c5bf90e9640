import itertools
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from pelton.v1.common_pb2 import FinishReason
from pelton_tokenizer.text.detokenizer import Detokenizer
from pelton_tokenizer.text.tool_calls import HermesParser, LlamaParser
from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.calls import joined
from tests.vocabularies import END_ID, save_vocabulary, word_mark_tokenizer

STOP, LENGTH = FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH
TOOL_CALLS = FinishReason.FINISH_REASON_TOOL_CALLS
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def vocabulary(vocabulary_folder):
    return Vocabulary(vocabulary_folder)


def stream(detokenizer, ids, cuts=None, ending=STOP):
    """Feeds the IDs in groups that end at `cuts`; by default, one by one."""
    bounds = [0, *sorted(range(1, len(ids)) if cuts is None else cuts), len(ids)]
    pieces = []
    for start, end in itertools.pairwise(bounds):
        pieces.append(detokenizer.push(ids[start:end], ending if end == len(ids) else None))
        if pieces[-1].HasField("end"):
            break
    return pieces


def test_no_token_leaves_memory_behind_and_one_past_the_vocabulary_is_silent(vocabulary_folder):
    fresh = Vocabulary(vocabulary_folder)
    tracemalloc.start()
    try:
        for id in range(fresh.size):
            fresh.text_bytes([id])
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 8 * fresh.size, "less than a pointer per token"
    assert fresh.text_bytes([fresh.size, 2**20]) == b""


def test_a_character_waits_for_its_last_byte(vocabulary, spell):
    pieces = stream(Detokenizer(vocabulary), spell("🌵", "!"), ending=LENGTH)
    assert [piece.text for piece in pieces] == ["", "", "", "🌵", "!"]


def test_a_character_cut_by_the_limit_becomes_one_replacement(vocabulary, spell):
    assert joined(stream(Detokenizer(vocabulary), spell("x€")[:3], ending=LENGTH)).text == "x\ufffd"


@quick
@given(ids=st.lists(st.integers(0, 330), min_size=1, max_size=30), data=st.data())
def test_any_grouping_equals_decoding_at_once(vocabulary, vocabulary_folder, ids, data):
    cuts = data.draw(st.sets(st.integers(1, len(ids)))) - {len(ids)}
    whole = joined(stream(Detokenizer(vocabulary), ids, cuts, LENGTH))
    reference = Tokenizer.from_file(str(vocabulary_folder / "tokenizer.json"))
    assert (whole.text, whole.token_ids) == (reference.decode(ids), ids)


@pytest.mark.parametrize("metaspace", [False, True])
def test_word_marks_keep_the_first_space_and_bytes_join(tmp_path, metaspace):
    tokenizer = word_mark_tokenizer(metaspace)
    vocabulary = Vocabulary(save_vocabulary(tmp_path, tokenizer))
    ids = tokenizer.encode("two three 日本\n", add_special_tokens=False).ids
    assert [tokenizer.id_to_token(id) for id in ids[:4]] == ["▁two", "▁three", "▁", "<0xE6>"]
    assert joined(stream(Detokenizer(vocabulary), [*ids, END_ID])).text == " two three 日本\n"


def test_the_token_that_stops_is_not_text_even_if_it_is_ordinary(vocabulary, spell):
    whole = joined(stream(Detokenizer(vocabulary), spell("go", "!")))
    assert (whole.text, whole.token_ids) == ("go", spell("go", "!"))


@pytest.mark.parametrize(
    ("stop", "script", "text", "unused"),
    [
        ("END", ["go", " EN", "</s>"], "go EN", []),
        (";", ["go", "!;"], "go!", ["hi", "</s>"]),
        ("<cut>", ["tea <", "cu", "t> milk"], "tea ", ["hi", "</s>"]),
        ("aab", ["a", "a", "a", "b"], "a", ["</s>"]),
        ("🌵", ["a🌵"], "a", ["b", "</s>"]),
    ],
)
def test_text_ends_before_a_stop_string(vocabulary, spell, stop, script, text, unused):
    ids = spell(*script, *unused)
    for cuts in [None, [], *([cut] for cut in range(1, len(ids)))]:
        whole = joined(stream(Detokenizer(vocabulary, [stop]), ids, cuts))
        assert (whole.text, whole.token_ids, whole.end.reason) == (text, spell(*script), STOP)


@quick
@given(
    text=st.text("abé", min_size=1, max_size=12),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_first_stop_to_be_completed_wins(vocabulary, spell, text, stops):
    expected = text
    for end in range(1, len(text) + 1):
        if starts := [end - len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: min(starts)]
            break
    for cuts in (None, []):
        pieces = stream(Detokenizer(vocabulary, stops), spell(*text), cuts, LENGTH)
        assert joined(pieces).text == expected


@pytest.mark.parametrize("keep_special", [False, True])
@pytest.mark.parametrize("keep_stop", [False, True])
@pytest.mark.parametrize(
    ("stop", "before", "said"),
    [
        ("<s>", "go", ["<s>"]),
        ("<s>", "go", [*"<s>"]),
        ("<s>user", "go<s>é", ["<s>", "user"]),
        ("\n<unk><s>", "<unk>go", ["\n", "<unk>", "<s>"]),
        ("END", "go<s>", ["END"]),
    ],
)
def test_a_stop_string_may_hold_control_tokens(
    vocabulary, spell, stop, before, said, keep_stop, keep_special
):
    shown = before if keep_special else before.replace("<s>", "").replace("<unk>", "")
    for cuts in (None, []):
        detokenizer = Detokenizer(
            vocabulary, [stop], keep_stop=keep_stop, keep_special=keep_special
        )
        whole = joined(stream(detokenizer, spell(before, *said, "hi", "</s>"), cuts))
        assert (whole.text, whole.token_ids) == (shown + stop * keep_stop, spell(before, *said))


def test_stop_strings_wait_for_min_tokens(vocabulary, spell):
    pieces = stream(Detokenizer(vocabulary, ["."], min_tokens=3), spell(*"a.b.c"), ending=LENGTH)
    assert joined(pieces).text == "a.b"


def parse_at_every_split(new_parser, text):
    """Returns the content and the calls, which must be the same however the text arrives."""
    results = []
    for parts in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        parser = new_parser()
        fed = [parser.feed(part, False) for part in parts] + [parser.feed("", True)]
        calls = [call for _, found in fed for call in found]
        assert len({call.id for call in calls}) == len(calls)
        named = [(call.name, json.loads(call.arguments)) for call in calls]
        results.append(("".join(content for content, _ in fed), named))
    assert all(result == results[0] for result in results)
    return results[0]


ARGUMENTS = [
    {"n": 3},
    {},
    {"s": "}é", "o": {"k": [1]}},
    {"s": '</tool_call> \\" <tool_call>'},
    {"half": "\ud83c"},
]


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_hermes_calls_are_taken_out_of_the_text(arguments):
    call = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    found = parse_at_every_split(HermesParser, f"a < b {call}\n{call}\n done")
    assert found == ("a < b done", [("f", arguments)] * 2)


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_llama_reply_that_names_a_tool_is_a_call(arguments):
    call = json.dumps({"parameters": arguments, "name": "f"})
    found = parse_at_every_split(lambda: LlamaParser(["f"]), f"\n{call}; {call}")
    assert found == ("", [("f", arguments)] * 2)


def test_a_hermes_call_needs_no_closing_tag_at_the_end():
    assert parse_at_every_split(HermesParser, '<tool_call>{"name": "f"}') == ("", [("f", {})])


@pytest.mark.parametrize(
    "text",
    [
        "plain {text} <tool",
        '{"name": "Ada", "born": 1815}',
        '{"name": "f", "parameters": {"a": ',
        '<tool_call>{"name": "f", "arguments": {"a": "b',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call> after',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        "<tool_call></tool_call>",
        "  ",
    ],
)
@pytest.mark.parametrize("new_parser", [HermesParser, lambda: LlamaParser(["f"])])
def test_what_is_no_call_stays_text(new_parser, text):
    assert parse_at_every_split(new_parser, text) == (text, [])


@pytest.mark.parametrize("single", [False, True])
def test_a_reply_with_calls_ends_as_tool_calls(vocabulary, spell, single):
    call = '<tool_call>{"name": "f"}</tool_call>'
    for cuts in (None, []):
        detokenizer = Detokenizer(vocabulary, call_parser=HermesParser(), single_call=single)
        whole = joined(stream(detokenizer, spell(call, call, "</s>"), cuts))
        assert (len(whole.tool_calls), whole.end.reason) == (1 if single else 2, TOOL_CALLS)
        assert whole.token_ids == (spell(call) if single else spell(call, call, "</s>"))


@pytest.mark.slow
def test_the_llama_3_vocabulary_round_trips(tmp_path):
    from benchmarks.llama3_tokenizer import write_tokenizer

    write_tokenizer(tmp_path / "tokenizer.json")
    vocabulary = Vocabulary(tmp_path)
    assert vocabulary.encode("Hello, world!", add_start=True) == [128000, 9906, 11, 1917, 0]
    for text in (
        "👩🏽‍🚀 launches 🚀🌵 from 🇳🇴",
        "水車は川の流れで回る。물레방아, 水轮机, 𠮷野家",
        "def f(x):\r\n\treturn {'é': x ** 2}  # \\u00e9\x00\n\n\n",
    ):
        pieces = stream(
            Detokenizer(vocabulary), vocabulary.encode(text, add_start=True), None, LENGTH
        )
        assert joined(pieces).text == text
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    everything = list(range(128_256))
    whole = Detokenizer(vocabulary).push(everything, LENGTH)
    assert whole.text == reference.decode(everything)
