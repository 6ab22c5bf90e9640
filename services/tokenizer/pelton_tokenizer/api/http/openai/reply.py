"""Pieces as OpenAI's objects. An unstreamed reply is the joined pieces, through the same code."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pelton.v1.common_pb2 import FinishReason
from pelton.v1.text_pb2 import GenerateResponse
from pelton_tokenizer.api.http.body import JsonObject
from pelton_tokenizer.api.http.dialect import Reply
from pelton_tokenizer.api.http.openai.body import GenerationBody

_LOGPROB_FLOOR = -9999.0  # JSON has no minus infinity
_FINISH_REASONS = {
    FinishReason.FINISH_REASON_STOP: "stop",
    FinishReason.FINISH_REASON_LENGTH: "length",
    FinishReason.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChoicesReply(Reply):
    """What chat and text completions share: the envelope and the usage."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    _body: GenerationBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        body, generation = self._body, self._generation
        self._prompts = generation.prompts  # of each choice
        self._created = int(time.time())
        self._prompt_tokens = sum(len(prompt.ids) for prompt in self._prompts[:: body.n])
        self._completion_tokens = self._cached_tokens = self._reasoning_tokens = 0
        self._begun: set[int] = set()

    @cached_property
    def _envelope(self) -> JsonObject:
        envelope = {
            "id": f"{self.id_prefix}-{self._id}",
            "object": self.chunk_object if self._body.stream else self.whole_object,
            "created": self._created,
            "model": self._model,
        }
        envelope["system_fingerprint"], envelope["weights_version"] = self._generation.weights
        return envelope

    def chunks(self, pieces: list[GenerateResponse]) -> Iterator[JsonObject]:
        for piece in pieces:
            self._count(piece)
            said = piece.text or piece.reasoning or piece.tool_calls
            has_news = said or piece.logprobs or piece.HasField("end")
            if has_news or self._body.return_token_ids or piece.index not in self._begun:
                chunk = {**self._envelope, "choices": [self._choice(piece)]}
                if self._body.stream_options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                yield chunk

    def idle_chunk(self, index: int) -> JsonObject:
        return {**self._envelope, "choices": [self._choice(GenerateResponse(index=index))]}

    def last_chunks(self) -> Iterator[JsonObject]:
        if self._body.stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage()}

    def whole(self, completions: list[GenerateResponse]) -> JsonObject:
        for completion in completions:
            self._count(completion)
        choices = map(self._choice, completions)
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _content(self, piece: GenerateResponse, first: bool) -> JsonObject:
        raise NotImplementedError

    def _count(self, piece: GenerateResponse) -> None:
        self._completion_tokens += len(piece.token_ids)
        if piece.HasField("end"):
            self._reasoning_tokens += piece.end.usage.reasoning_tokens
            if piece.index % self._body.n == 0:
                self._cached_tokens += piece.end.usage.cached_tokens

    def _choice(self, piece: GenerateResponse) -> JsonObject:
        first = piece.index not in self._begun
        self._begun.add(piece.index)
        reason = _FINISH_REASONS.get(piece.end.reason) if piece.HasField("end") else None
        choice = {"index": piece.index, **self._content(piece, first), "finish_reason": reason}
        if self._body.return_token_ids:
            choice["token_ids"] = iter(piece.token_ids)
        return choice

    def _prompt_token_ids(self, index: int) -> JsonObject:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": iter(self._prompts[index].ids)} if wanted else {}

    def _usage(self) -> JsonObject:
        details = {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            **(details if self._reasoning_tokens else {}),
        }

    def _token_name(self, id: int) -> str:
        """Distinct for each token, since names are keys among the alternatives."""
        as_id = self._body.return_tokens_as_token_ids
        spelling = b"" if as_id else self._vocabulary.token_bytes(id)
        try:
            return spelling.decode() or f"token_id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def floored(logprob: float) -> float:
    return logprob if logprob > _LOGPROB_FLOOR else _LOGPROB_FLOOR
