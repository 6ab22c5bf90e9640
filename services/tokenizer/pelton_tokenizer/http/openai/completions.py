"""/v1/completions."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pelton.v1.common_pb2 import TokenLogprobs
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse, TokenIds
from pelton_tokenizer.http.body import JsonObject, Uint32
from pelton_tokenizer.http.openai.body import GenerationBody
from pelton_tokenizer.http.openai.reply import Reply, floored
from pelton_tokenizer.limits import (
    MAX_COMPLETIONS,
    check_request,
)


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


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_batched), Field(max_length=MAX_COMPLETIONS)]
    max_tokens: Uint32 | None = 16
    logprobs: Uint32 | None = None
    echo: bool = False
    add_special_tokens: Literal[True] = True

    def requests(self) -> list[GenerateRequest]:
        common = self._request()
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


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._offsets = [0] * len(self._prompt_ids)

    def _content(self, piece: GenerateResponse, first: bool) -> JsonObject:
        text = piece.text
        positions: list[TokenLogprobs | None] = list(piece.logprobs)
        ids = [position.token_id for position in piece.logprobs]
        if first and self._body.echo:
            prompt_ids = self._prompt_ids[piece.index]
            text = self._prompt_text(piece.index) + text
            positions = [None, *piece.prompt_logprobs, *positions]  # nothing predicts the first
            ids = [*prompt_ids, *ids]
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [self._token_name(id) for id in ids],
            "token_logprobs": [floored(p.logprob) if p else None for p in positions],
            "top_logprobs": [self._alternatives(p) if p else None for p in positions],
            "text_offset": [self._advance(piece.index, id) for id in ids],
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, index: int) -> str:
        prompt = self._body.prompt[index // self._body.n]
        if isinstance(prompt, str):
            return prompt
        return self._vocabulary.text_bytes(prompt).decode(errors="replace")

    def _alternatives(self, position: TokenLogprobs) -> dict[str, float]:
        pairs = [*zip(position.top_token_ids, position.top_logprobs, strict=True)]
        names: dict[str, float] = {}
        for id, logprob in [*pairs, (position.token_id, position.logprob)]:
            names.setdefault(self._token_name(id), floored(logprob))
        return names

    def _advance(self, index: int, id: int) -> int:
        """Return where this token starts in the choice's text, in characters."""
        start = self._offsets[index]
        spelling = self._vocabulary.text_bytes((id,))
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelling)
        return start
