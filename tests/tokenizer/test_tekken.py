"""A checkpoint whose only tokenizer is Mistral's tekken.json."""

import json
import shutil
from base64 import b64encode

import pytest
from transformers.integrations.mistral.tokenizer import MistralConverter

from pelton_common.errors import CheckpointError
from pelton_tokenizer.chat.capabilities import Capabilities, calls_message
from pelton_tokenizer.chat.template import load_templates
from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.engine.reference import greedy, make_engine

CONTROL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
WORDS = ["er", "at", " w", "ater", " water", "he", "el", " whe", " wheel", "é", "fé", "never kept"]


def save_tekken(folder, version="v13"):
    words = [*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS)]
    sizes = {"default_vocab_size": 20 + len(words) - 1, "default_num_special_tokens": 20}
    content = {
        "config": {"pattern": r" ?\p{L}+|\p{N}|\s+|.", "version": version, **sizes},
        "vocab": [{"token_bytes": b64encode(word).decode()} for word in words],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(CONTROL)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def test_it_has_the_tokens_of_transformers_conversion(tmp_path):
    ours = Vocabulary(save_tekken(tmp_path))
    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted()
    text = "[INST]A water wheeler, later, at the café 12 🌵 never kept[/INST]<SPECIAL_9></s>"
    ids = ours.encode(text, add_start=True)
    assert ids == [1, *theirs.encode(text).ids]
    assert ours.decode(ids[1:], keep_special=True) == text


@pytest.mark.parametrize(
    ("version", "turns"),
    [
        (
            "v7",
            '[INST]a[/INST][TOOL_CALLS][{"name": "f", "arguments": {"key": "b"}, '
            '"id": "call00000"}]</s>'
            "[TOOL_RESULTS]call00000[TOOL_CONTENT]c[/TOOL_RESULTS]TOOLS[INST]a[/INST]",
        ),
        (
            "v11",
            '[INST]a[/INST][TOOL_CALLS]f[CALL_ID]call00000[ARGS]{"key": "b"}</s>'
            "[TOOL_RESULTS]call00000[TOOL_CONTENT]c[/TOOL_RESULTS]TOOLS[INST]a[/INST]",
        ),
        (
            "v13",
            'TOOLS[INST]a[/INST][TOOL_CALLS]f[ARGS]{"key": "b"}</s>'
            "[TOOL_RESULTS]c[/TOOL_RESULTS][INST]a[/INST]",
        ),
    ],
)
def test_chats_are_laid_out_as_mistral_common_does(tmp_path, version, turns):
    template, _ = load_templates(save_tekken(tmp_path, version), None, {})
    user, call = {"role": "user", "content": "a"}, calls_message("b")
    call["tool_calls"][0]["function"]["name"] = "f"
    result = {"role": "tool", "tool_call_id": "call00000", "content": "c"}
    text = template.render([{"role": "system", "content": "s"}, user, call, result, user], [1], {})
    turns = turns.replace("TOOLS[INST]", "[AVAILABLE_TOOLS][1][/AVAILABLE_TOOLS][INST]")
    assert text == f"<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT]{turns}"
    assert Capabilities(template).takes_tools


@pytest.mark.slow
def test_grammars_know_its_vocabulary(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "m", ignore=shutil.ignore_patterns("*token*"))
    params = greedy(20, ignore_eos=False, regex="café (water|wheel)")
    [completion] = make_engine(save_tekken(folder)).generate([[1]], params)
    text = Vocabulary(folder).decode(completion.token_ids, keep_special=False)
    assert text in ("café water", "café wheel")


def test_a_file_of_another_kind_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text('{"vocab": 3}')
    with pytest.raises(CheckpointError, match=r"tekken\.json is not a Tekken tokenizer"):
        Vocabulary(tmp_path)
