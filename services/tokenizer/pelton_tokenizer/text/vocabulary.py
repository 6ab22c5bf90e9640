"""A checkpoint's tokenizer: text to IDs, and each ID's bytes."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, normalizers

from pelton_common.byte_level import BYTE_OF_CHAR
from pelton_common.checkpoint import read_json
from pelton_common.errors import RequestError
from pelton_tokenizer.limits import MAX_TEXT_BYTES, check_limit
from pelton_tokenizer.text.tokenizer_files import load_tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPOKEN_TAGS = ("<tool_call>", "</tool_call>")  # text, even where they are control tokens
_BRACKETED = re.compile(r"<\S+>|\[\S+\]")


class Wrapping(NamedTuple):
    """The tokens that a tokenizer puts around a text, or a pair of them."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # whether a second text, and what follows it, is of a second type


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer, self.named_tokens = load_tokenizer(folder)
        self._added: dict[int, AddedToken] = self._tokenizer.get_added_tokens_decoder()
        named = set(self.named_tokens.values())
        control = {id: t for id, t in self._added.items() if t.special or t.content in named}
        self.control_tokens = {id: token.content for id, token in control.items()}
        self._silent_ids = {id for id, t in control.items() if t.content not in _SPOKEN_TAGS}

        # Reserved tokens are matched before normalizing, so one with this mark inside it is not
        # matched. The normalizer then drops the mark, which leaves the same text, as plain text.
        self._mark = str(10**19 + secrets.randbelow(9 * 10**19))
        steps = [normalizers.Replace(self._mark, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._reserved: dict[str, list[str]] = {}  # by their first two characters
        self._reserve(control.values())

        decoder = self._tokenizer.decoder
        decoding = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._byte_level = '"ByteLevel"' in decoding
        self._byte_fallback = '"ByteFallback"' in decoding
        self._drops_first_space = decoder is None or decoder.decode(["▁a"]) == "a"

        rows = read_json(folder / "config.json", optional=True).get("vocab_size")
        self.embedding_rows = rows if isinstance(rows, int) else None
        self.size: int = max(self._tokenizer.get_vocab_size(), self.embedding_rows or 0)
        self._spoken = list(map(self._spell, range(self.size)))  # whole, so that memory stays flat

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_start)
        ids: list[int] = encoding.ids
        return ids

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """With nothing around them."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def wrapping(self, pair: bool) -> Wrapping:
        whole = self._tokenizer.encode("a", "a" if pair else None)
        own = [index for index, is_added in enumerate(whole.special_tokens_mask) if not is_added]
        ids, half = whole.ids, len(own) // 2
        between = ids[own[half - 1] + 1 : own[half]] if pair else []
        return Wrapping(ids[: own[0]], between, ids[own[-1] + 1 :], any(whole.type_ids))

    def offsets(self, text: str, *, add_start: bool) -> list[int]:
        """The character of `text` at which each of its tokens starts."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_start)
        starts, reached = [], 0
        for start, end in encoding.offsets:
            # Some tokenizers leave a token's space out of its span. What they add has no span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def decode(self, ids: Sequence[int], *, keep_special: bool) -> str:
        if (highest := max(ids, default=0)) >= self.size:
            raise RequestError(f"token ID {highest} is outside the vocabulary of {self.size}")
        text = bytearray()
        for id in ids:
            text += self._spoken[id] or (self.token_bytes(id) if keep_special else b"")
        check_limit("the length of the text", len(text), MAX_TEXT_BYTES)
        return text.removeprefix(b" " * self._drops_first_space).decode(errors="replace")

    def reserve_markers(self, template_text: str, but: Collection[str]) -> None:
        """Keep users from writing the added tokens that a template writes, special or not."""
        self._reserve(
            [
                token
                for id, token in self._added.items()
                if id not in self.control_tokens and token.content not in but
                if _BRACKETED.fullmatch(token.content) and token.content in template_text
            ]
        )

    def as_plain_text(self, text: str) -> str:
        """Return `text` in a form that encodes to the same characters but no reserved token."""
        for start, tokens in self._reserved.items():
            for token in tokens if start in text else ():
                text = text.replace(token, token[0] + self._mark + token[1:])
        return text

    def token_id(self, token: str) -> int | None:
        id: int | None = self._tokenizer.token_to_id(token)
        return id

    def text_bytes(self, ids: Sequence[int]) -> bytes:
        """What these tokens add to a completion. Control tokens add nothing."""
        spoken, size = self._spoken, self.size
        return b"".join([spoken[id] if id < size else self._spell(id) for id in ids])

    def all_bytes(self, ids: Sequence[int]) -> bytes:
        """The same, with control tokens spelt out."""
        return b"".join(map(self.token_bytes, ids))

    def token_bytes(self, id: int) -> bytes:
        return (self._spoken[id] if id < self.size else b"") or self._look_up(id)

    def _look_up(self, id: int) -> bytes:
        token: str | None = self._tokenizer.model.id_to_token(id)
        if id in self._added and (token is None or id in self.control_tokens):
            return str(self._added[id].content).encode()  # plain text, which no decoder may read
        if token is None:  # an embedding row that no token uses
            return b""
        if self._byte_level:
            try:
                return bytes(map(BYTE_OF_CHAR.__getitem__, token))
            except KeyError:  # an added token that the model lists too
                return token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space from a first token, so this one goes second.
        decoder = self._tokenizer.decoder
        return (decoder.decode(["a", token])[1:] if decoder else f" {token}").encode()

    def _spell(self, id: int) -> bytes:
        return b"" if id in self._silent_ids else self._look_up(id)

    def _reserve(self, tokens: Collection[AddedToken]) -> None:
        self._tokenizer.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in tokens
            ]
        )
        for token in tokens:
            if len(token.content) > 1:
                self._reserved.setdefault(token.content[:2], []).append(token.content)
