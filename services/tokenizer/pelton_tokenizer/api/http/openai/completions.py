"""/v1/completions."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pelton.v1.common_pb2 import TokenLogprobs
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse, TokenIds
from pelton_tokenizer.api.http.body import JsonObject
from pelton_tokenizer.api.http.openai.body import Alternatives, GenerationBody, MaxTokens
from pelton_tokenizer.api.http.openai.reply import ChoicesReply, floored
from pelton_tokenizer.limits import MAX_COMPLETIONS, check_request

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _batched(prompt: Any) -> Any:
    """A prompt is text or IDs, and a batch is a list of prompts."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    batch = prompt if is_batch else [prompt]
    for item in batch:
        if not isinstance(item, str | list):
            raise ValueError("must be text, a list of token IDs, or a list of either")
        for id in item if isinstance(item, list) else ():
            if type(id) is not int or not 0 <= id < 2**32:
                raise ValueError(f"{json.dumps(id)[:40]} is not a token ID")
    return batch


def _none_if_false(logprobs: Any) -> Any:
    return None if logprobs is False else logprobs


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_batched), Field(max_length=MAX_COMPLETIONS)]
    max_tokens: MaxTokens = 16
    logprobs: Annotated[Alternatives | None, BeforeValidator(_none_if_false)] = None
    echo: bool = False
    add_special_tokens: bool = True

    def requests(self) -> list[GenerateRequest]:
        common = self._request(no_start_token=not self.add_special_tokens)
        if self.logprobs is not None:
            common.params.logprobs = self.logprobs
            if self.echo:
                common.params.prompt_logprobs = self.logprobs
        check_request(common, len(self.prompt))  # before it is multiplied
        requests = [
            GenerateRequest(prompt=prompt)
            if isinstance(prompt, str)
            else GenerateRequest(token_ids=TokenIds(ids=prompt))
            for prompt in self.prompt
        ]
        for request in requests:
            request.MergeFrom(common)
        return requests


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._cursors = [_Cursor() for _ in self._prompts]
        self._echoes: dict[int, str] = {}  # by the number of the prompt

    def _content(self, piece: GenerateResponse, first: bool) -> JsonObject:
        echo = self._echo(piece.index) if first and self._body.echo else None
        content: JsonObject = {"text": (echo or "") + piece.text, "logprobs": None}
        if self._body.logprobs is not None:
            content["logprobs"] = self._logprobs(piece, echo)
        return content | self._prompt_token_ids(piece.index) if first else content

    def _logprobs(self, piece: GenerateResponse, echo: str | None) -> JsonObject:
        prompt, cursor = self._prompts[piece.index], self._cursors[piece.index]
        prompt_ids = () if echo is None else prompt.ids
        unscored = [None] * (echo is not None)  # nothing predicts a prompt's first token

        def positions() -> Iterable[TokenLogprobs]:
            return chain(piece.prompt_logprobs, piece.logprobs)

        def offsets() -> Iterator[int]:
            if echo is not None:
                yield from prompt.offsets or self._offsets(_Cursor(), prompt_ids)
                cursor.characters = len(echo)
            yield from self._offsets(cursor, piece.token_ids)

        return {
            "tokens": map(self._token_name, chain(prompt_ids, piece.token_ids)),
            "token_logprobs": chain(unscored, (floored(p.logprob) for p in positions())),
            "top_logprobs": chain(unscored, map(self._alternatives, positions())),
            "text_offset": offsets(),
        }

    def _echo(self, index: int) -> str:
        number = index // self._body.n
        if number not in self._echoes:
            prompt = self._body.prompt[number]
            is_text = isinstance(prompt, str)
            self._echoes[number] = (
                prompt if is_text else self._spell(prompt).decode(errors="replace")
            )
        return self._echoes[number]

    def _spell(self, ids: Sequence[int]) -> bytes:
        skip = self._body.skip_special_tokens
        return self._vocabulary.text_bytes(ids) if skip else self._vocabulary.all_bytes(ids)

    def _offsets(self, cursor: "_Cursor", ids: Iterable[int]) -> Iterator[int]:
        return (cursor.advance(self._spell((id,))) for id in ids)

    def _alternatives(self, position: TokenLogprobs) -> dict[str, float]:
        pairs = [*zip(position.top_token_ids, position.top_logprobs, strict=True)]
        names: dict[str, float] = {}
        for id, logprob in [*pairs, (position.token_id, position.logprob)]:
            names.setdefault(self._token_name(id), floored(logprob))
        return names


class _Cursor:
    """A place in a choice's text."""

    def __init__(self) -> None:
        self.characters = 0
        self._decoder = _Utf8Decoder("replace")

    def advance(self, spelling: bytes) -> int:
        """Pass a token, and return the character that holds its first byte."""
        start = self.characters
        if spelling:
            self.characters += len(self._decoder.decode(spelling[:1]))
            unfinished, _ = self._decoder.getstate()
            start = self.characters - (not unfinished)
            self.characters += len(self._decoder.decode(spelling[1:]))
        return start
