"""Read a checkpoint's tokenizer: tokenizer.json, as the files beside it amend it.

The rules are those of transformers, which is what the model was trained through.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from pelton_common.checkpoint import TEKKEN, read_json, read_text
from pelton_common.errors import CheckpointError
from pelton_common.tekken import NAMED_TOKENS, convert_tekken, has_only_tekken

log = logging.getLogger(__name__)

Settings = dict[str, Any]

_OTHER_FORMATS = ("tokenizer.model", "vocab.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which they get new IDs.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def load_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Return the tokenizer, and its named tokens: {"bos_token": "<s>", ...}."""
    path = folder / "tokenizer_config.json"
    if has_only_tekken(folder):
        tokenizer = _parse(json.dumps(convert_tekken(folder)), folder / TEKKEN)
        settings = NAMED_TOKENS | _read_settings(path)
    else:
        tokenizer, settings = _read(folder / "tokenizer.json"), _read_settings(path)
    try:
        named = _named_tokens(settings)
        special = [*named.values(), *_unnamed_special_tokens(settings)]
        tokenizer.add_tokens(list(_declared_tokens(folder, settings, tokenizer, special)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} or a file beside it declares a token badly ({error!r}): fix it or download "
            "it again"
        ) from None
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special if token.content not in known])
    if _is_llama_2_style(folder, settings, tokenizer):
        _place_word_marks(tokenizer, settings)
    _follow_encoder_class(tokenizer, settings)
    if settings.get("split_special_tokens"):
        log.warning("%s: split_special_tokens is ignored, as it would split the template's", path)
    return tokenizer, {name: token.content for name, token in named.items()}


def _read(path: Path) -> Tokenizer:
    other = next((name for name in _OTHER_FORMATS if path.with_name(name).exists()), None)
    if other and not path.exists():
        raise CheckpointError(
            f"{path} is missing: the tokenizer is only there as {other}; convert it with "
            "transformers' `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)`"
        )
    return _parse(read_text(path), path)


def _parse(text: str, path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(
            f"{path} is truncated or not a tokenizer ({error}): download it again"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read_settings(path: Path) -> Settings:
    """special_tokens_map.json wins in the older layout, and only fills gaps in the newer one."""
    own = read_json(path, optional=True)
    older = read_json(path.with_name("special_tokens_map.json"), optional=True)
    layers = (older, own) if "added_tokens_decoder" in own else (own, older)
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def _named_tokens(settings: Settings) -> dict[str, AddedToken]:
    extra = settings.get("extra_special_tokens")
    entries = dict.fromkeys(_STANDARD_NAMES) | {
        name: entry for name, entry in settings.items() if name.endswith("_token")
    }
    entries |= extra if isinstance(extra, dict) else {}
    return {
        name: _special_token(entry)
        for name, entry in entries.items()
        if entry and isinstance(entry, str | dict)  # add_bos_token is a switch
    }


def _unnamed_special_tokens(settings: Settings) -> list[AddedToken]:
    entries = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return list(map(_special_token, entries)) if isinstance(entries, list) else []


def _special_token(entry: str | Settings) -> AddedToken:
    return _token(({"content": entry} if isinstance(entry, str) else entry) | {"special": True})


def _token(entry: Settings) -> AddedToken:
    return AddedToken(entry["content"], **{f: entry[f] for f in _TOKEN_FLAGS if f in entry})


def _declared_tokens(
    folder: Path, settings: Settings, tokenizer: Tokenizer, special: list[AddedToken]
) -> Iterator[AddedToken]:
    """The added tokens that the other files list, in the order of their IDs."""
    if (entries := settings.get("added_tokens_decoder")) is not None:
        yield from (_token(entries[id]) for id in sorted(entries, key=int))
        return
    ids = read_json(folder / "added_tokens.json", optional=True)
    known = tokenizer.get_added_tokens_decoder()
    special_texts = {token.content for token in special}
    for text in sorted(ids, key=ids.__getitem__):
        if ids[text] not in known:
            yield _token({"content": text, "special": text in special_texts})


def _is_llama_2_style(folder: Path, settings: Settings, tokenizer: Tokenizer) -> bool:
    """Other families and byte-level vocabularies name this class too, and don't mean it."""
    family = read_json(folder / "config.json", optional=True).get("model_type", "llama")
    return (
        settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        and family == "llama"
        and getattr(tokenizer.model, "byte_fallback", False)
    )


def _place_word_marks(tokenizer: Tokenizer, settings: Settings) -> None:
    """A legacy tokenizer starts a word after every added token, a newer one only at the start."""
    scheme = "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme if settings.get("add_prefix_space", True) else "never", split=False
    )


def _follow_encoder_class(tokenizer: Tokenizer, settings: Settings) -> None:
    """These classes outrank tokenizer.json: one on white space, the other on case and accents."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name == "XLMRobertaTokenizer" and isinstance(tokenizer.model, models.Unigram):
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif name == "BertTokenizer" and isinstance(tokenizer.model, models.WordPiece):
        accents = settings.get("strip_accents")
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=None if accents is None else bool(accents),
            lowercase=bool(settings.get("do_lower_case", True)),
        )
