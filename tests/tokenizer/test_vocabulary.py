"""Tokenizers as people have them, against transformers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_common.errors import CheckpointError
from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.server import SMOLLM
from tests.vocabularies import byte_level_tokenizer, save_vocabulary, word_mark_tokenizer

ADDED = ["<|end|>", "[MARK]", "café", "a▁b", "Ġo", "<pad>", "<img>"]
PARTS = [*ADDED, "<s>", "</s>", "one", "two", " ", " ", "  ", "\n", "é", "🌵", "<", "7"]


def write_json(path, content):
    path.write_text(json.dumps(content))


def random_checkpoint(folder, draw):
    """Draws a kind of tokenizer.json, a class, and a place to declare each further token."""
    byte_level = draw.random() < 0.4
    tokenizer = byte_level_tokenizer() if byte_level else word_mark_tokenizer(draw.random() < 0.5)
    # With a normalizer that prepends a word mark, a normalized token needs a space before it.
    plain = byte_level or tokenizer.normalizer is None
    classes = ["PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast"]
    settings = {"tokenizer_class": draw.choice(classes), "unk_token": "<unk>"}
    for switch in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token"):
        settings |= draw.choice([{}, {switch: False}, {switch: True}])
    new = dict(enumerate(draw.sample(ADDED[:5], 3), tokenizer.get_vocab_size()))
    files = {}
    if draw.random() < 0.6:
        settings["added_tokens_decoder"] = {
            id: {
                "content": text,
                "special": draw.random() < 0.5,
                "normalized": plain and draw.random() < 0.5,
                "lstrip": draw.random() < 0.2,
                "rstrip": draw.random() < 0.2,
            }
            for id, text in reversed([(2, "</s>"), *new.items()])
        }
    elif draw.random() < 0.7:
        files["added_tokens.json"] = {text: id for id, text in new.items()}
        files["special_tokens_map.json"] = {"pad_token": {"content": "<pad>", "normalized": False}}
    settings |= draw.choice([{}, {"pad_token": "<pad>"}])
    settings |= draw.choice(
        [
            {},
            {"additional_special_tokens": ["<img>"]},
            {"extra_special_tokens": ["<img>"]},
            {"extra_special_tokens": {"image_token": "<img>"}},
        ]
    )
    family = draw.choice(["llama", "llama", "mistral", "phi3", "granite"])
    save_vocabulary(folder, tokenizer, **settings)
    for name, content in (files | {"config.json": {"model_type": family}}).items():
        write_json(folder / name, content)
    return folder


def random_text(draw):
    return "".join(draw.choices(PARTS, k=draw.randrange(8)))


@pytest.mark.parametrize("seed", range(60))
def test_any_kind_of_tokenizer_gives_the_ids_of_transformers(tmp_path, seed):
    draw = random.Random(seed)
    folder = random_checkpoint(tmp_path, draw)
    ours, theirs = Vocabulary(folder), AutoTokenizer.from_pretrained(folder)
    for text in (random_text(draw) for _ in range(60)):
        for start in (False, True):
            assert ours.encode(text, add_start=start) == theirs.encode(
                text, add_special_tokens=start
            ), text
    for id, token in theirs.added_tokens_decoder.items():
        assert ours.token_bytes(id).decode() == token.content
        assert ours.decode([id], keep_special=True) == token.content


@pytest.mark.parametrize("metaspace", [False, True])
def test_ids_decode_as_in_the_tokenizers_library(tmp_path, metaspace):
    tokenizer, draw = word_mark_tokenizer(metaspace), random.Random(0)
    vocabulary = Vocabulary(save_vocabulary(tmp_path, tokenizer))
    for ids in (tokenizer.encode(random_text(draw)).ids for _ in range(200)):
        for keep in (False, True):
            assert vocabulary.decode(ids, keep_special=keep) == tokenizer.decode(ids, not keep)


@pytest.mark.slow
def test_a_real_tokenizer_gives_the_ids_of_transformers():
    folder = find_checkpoint(SMOLLM, TOKENIZER_FILES)
    text = "<|im_start|>Grüße, 2026!\n\tdef f(x): <repo_name> 🌵<|im_end|>"
    theirs = AutoTokenizer.from_pretrained(folder).encode(text)
    assert Vocabulary(folder).encode(text, add_start=True) == theirs


@pytest.mark.parametrize("names", [["vocab.json", "merges.txt"], ["tokenizer.model"]])
def test_a_tokenizer_in_another_format_gets_the_command_that_converts_it(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=f"only there as {names[0]}.*save_pretrained"):
        Vocabulary(tmp_path)


@pytest.mark.parametrize("entries", [[1], {"x": {"content": "a"}}, {"5": "a"}, {"5": {}}])
def test_badly_declared_tokens_get_a_line_that_names_the_file(tmp_path, entries):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json"):
        Vocabulary(save_vocabulary(tmp_path, added_tokens_decoder=entries))


def test_a_setting_that_is_not_honoured_is_named(tmp_path, caplog):
    Vocabulary(save_vocabulary(tmp_path, split_special_tokens=True))
    assert "split_special_tokens is ignored" in caplog.text
