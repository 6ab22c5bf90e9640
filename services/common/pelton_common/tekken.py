"""Mistral's tekken.json, as the tokenizer.json that some of its models are published without."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from pelton_common.byte_level import CHAR_OF_BYTE
from pelton_common.checkpoint import TEKKEN, read_json
from pelton_common.errors import CheckpointError

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Of files from before they were listed.
_FIRST_CONTROL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def has_only_tekken(folder: Path) -> bool:
    return (folder / TEKKEN).exists() and not (folder / "tokenizer.json").exists()


def convert_tekken(folder: Path) -> dict[str, Any]:
    try:
        return _convert(read_json(folder / TEKKEN))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder / TEKKEN} is not a Tekken tokenizer ({error!r}): download it again"
        ) from None


def _convert(tekken: dict[str, Any]) -> dict[str, Any]:
    """Control tokens come first. The others follow in the order in which they are merged."""
    config, control = tekken["config"], _control_tokens(tekken)
    entries = tekken["vocab"][: config["default_vocab_size"] - len(control)]
    words = [b64decode(e["token_bytes"]).decode("latin-1").translate(CHAR_OF_BYTE) for e in entries]
    ids = {text: id for id, text in enumerate([*control, *words])}
    split = {"type": "Split", "pattern": {"Regex": config["pattern"]}, "behavior": "Isolated"}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, **_ADDED} for id, text in enumerate(control)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split | {"invert": False}, _BYTES]},
        "post_processor": _starting_with(NAMED_TOKENS["bos_token"], ids),
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": ids, "merges": _merges(words), "ignore_merges": True},
    }


def _control_tokens(tekken: dict[str, Any]) -> list[str]:
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_CONTROL_TOKENS.split()))
    count = tekken["config"]["default_num_special_tokens"]
    return [named.get(id, f"<SPECIAL_{id}>") for id in range(count)]


def _merges(words: list[str]) -> list[tuple[str, str]]:
    """Any two words that spell a third are merged into it."""
    known = set(words)
    return [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]


def _starting_with(token: str, ids: dict[str, int]) -> dict[str, Any]:
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]}},
    }
