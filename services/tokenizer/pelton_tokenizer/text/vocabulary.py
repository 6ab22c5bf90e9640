"""A checkpoint's tokenizer: text to IDs, and each ID's bytes."""

import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from pelton_common.checkpoint import read_json, read_text
from pelton_common.errors import CheckpointError, RequestError
from pelton_tokenizer.text.tool_calls import CLOSE_TAG, OPEN_TAG

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells the visible Latin-1 bytes as themselves, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = _load(folder / "tokenizer.json")
        self.named_tokens = _named_tokens(folder)  # {"bos_token": "<s>", ...}
        control = _declare_control_tokens(self._tokenizer, set(self.named_tokens.values()))
        self._control_texts = [text for text in control.values() if len(text) > 1]
        self._control_starts = {text[:2] for text in self._control_texts}
        self._silent_ids = {id for id in control if control[id] not in (OPEN_TAG, CLOSE_TAG)}

        # Control tokens are matched before normalizing, so one with this mark inside it is not
        # matched. The normalizer then drops the mark, which leaves the same text, as plain text.
        self._mark = str(10**19 + secrets.randbelow(9 * 10**19))
        steps = [normalizers.Replace(self._mark, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])

        decoder = self._tokenizer.decoder
        decoding = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._byte_level = '"ByteLevel"' in decoding
        self._byte_fallback = '"ByteFallback"' in decoding

        rows = read_json(folder / "config.json", optional=True).get("vocab_size")
        self.embedding_rows = rows if isinstance(rows, int) else None
        self.size: int = max(self._tokenizer.get_vocab_size(), self.embedding_rows or 0)
        self._spoken = list(map(self._spell, range(self.size)))  # whole, so that memory stays flat

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_start)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int], *, keep_special: bool) -> str:
        if (highest := max(ids, default=0)) >= self.size:
            raise RequestError(f"token ID {highest} is outside the vocabulary of {self.size}")
        kept = [id for id in ids if keep_special or id not in self._silent_ids]
        text: str = self._tokenizer.decode_batch([kept], skip_special_tokens=False)[0]
        return text

    def as_plain_text(self, text: str) -> str:
        """Return `text` in a form that encodes to the same characters but no control token."""
        if any(start in text for start in self._control_starts):
            for control in self._control_texts:
                text = text.replace(control, control[0] + self._mark + control[1:])
        return text

    def token_id(self, token: str) -> int | None:
        id: int | None = self._tokenizer.token_to_id(token)
        return id

    def text_bytes(self, ids: Sequence[int]) -> bytes:
        """What these tokens add to a completion. Control tokens add nothing."""
        spoken, size = self._spoken, self.size
        return b"".join([spoken[id] if id < size else self._spell(id) for id in ids])

    def _spell(self, id: int) -> bytes:
        return b"" if id in self._silent_ids else self.token_bytes(id)

    def token_bytes(self, id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(id)
        if token is None:  # an embedding row that no token uses
            return b""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF_CHAR.__getitem__, token))
            except KeyError:  # an added token, which is plain text
                return token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space from a first token, so this one goes second.
        decoder = self._tokenizer.decoder
        return (decoder.decode(["a", token])[1:] if decoder else f" {token}").encode()


def _load(path: Path) -> Tokenizer:
    if not path.exists() and path.with_name("tokenizer.model").exists():
        raise CheckpointError(
            f"{path} is missing: make it from tokenizer.model with transformers' "
            "`AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)`"
        )
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(
            f"{path} is truncated or not a tokenizer ({error}): download it again"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _named_tokens(folder: Path) -> dict[str, str]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        content = read_json(folder / name, optional=True)
        settings |= {key: value for key, value in content.items() if value is not None}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _declare_control_tokens(tokenizer: Tokenizer, named: set[str]) -> dict[int, str]:
    """Make every special or named token one that is matched before normalizing."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for text in named - added.keys():
        if tokenizer.token_to_id(text) is not None:
            added[text] = AddedToken(text)
    control = [token for text, token in added.items() if token.special or text in named]
    tokenizer.add_special_tokens(
        [
            AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False, special=True)
            for t in control
        ]
    )
    return {id: t.content for id, t in tokenizer.get_added_tokens_decoder().items() if t.special}
