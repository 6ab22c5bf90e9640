import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from pelton.v1.common_pb2 import FinishReason
from pelton_tokenizer.text.detokenizer import Detokenizer
from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.calls import joined
from tests.vocabularies import END_ID, save_vocabulary, word_mark_tokenizer

STOP, LENGTH = FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH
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
