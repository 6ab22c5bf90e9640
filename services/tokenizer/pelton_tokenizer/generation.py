"""The completions of one call, as a stream of pieces."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.engine_pb2 import Output
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton_common.errors import RequestError
from pelton_tokenizer.engine_link import EngineLink
from pelton_tokenizer.job import Job
from pelton_tokenizer.record import CallRecord
from pelton_tokenizer.text.detokenizer import Detokenizer
from pelton_tokenizer.text.prompts import Prompt
from pelton_tokenizer.text.vocabulary import Vocabulary


class Completion:
    def __init__(self, index: int, job: Job, detokenizer: Detokenizer) -> None:
        self.index = index
        self.job = job
        self._detokenizer = detokenizer
        self._cached_tokens: int | None = None

    def piece(self, output: Output, record: CallRecord) -> GenerateResponse:
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens or output.end.usage.cached_tokens
            record.started(len(self.job.prompt_ids), self._cached_tokens, output.queue_seconds)
        ending = output.end.reason if output.HasField("end") else None
        piece = self._detokenizer.push(output.token_ids[:], ending)
        piece.index = self.index
        record.generated(len(piece.token_ids))
        if output.logprobs:
            piece.logprobs.extend(output.logprobs[: len(piece.token_ids)])
        if output.prompt_logprobs:
            piece.prompt_logprobs.extend(output.prompt_logprobs)
        if piece.HasField("end"):
            piece.end.seed = self.job.seed
            piece.end.usage.prompt_tokens = len(self.job.prompt_ids)
            piece.end.usage.completion_tokens = self._detokenizer.tokens
            piece.end.usage.cached_tokens = self._cached_tokens
        return piece


class Generation:
    """Each turn of `async for` gives one piece for every completion that has news."""

    def __init__(self, link: EngineLink, vocabulary: Vocabulary, record: CallRecord) -> None:
        self.prompt_ids: list[Sequence[int]] = []  # of each completion
        self._link = link
        self._vocabulary = vocabulary
        self._record = record
        self._unfinished: dict[int, Completion] = {}
        self._news = asyncio.Event()

    def start(self, request: GenerateRequest, prompt: Prompt) -> None:
        params = request.params
        if prompt.grammar is not None:
            params = SamplingParams(lark_grammar=prompt.grammar)
            params.MergeFrom(request.params)
        for seed in _seeds(request):
            traceparent = self._record.traceparent
            job = Job(prompt.ids, params, seed, request.cache_salt, traceparent, self._news.set)
            detokenizer = Detokenizer(
                self._vocabulary,
                request.stop[:],
                params.min_tokens,
                prompt.new_call_parser() if prompt.new_call_parser else None,
                request.chat.single_tool_call,
            )
            index = len(self.prompt_ids)
            self.prompt_ids.append(prompt.ids)
            self._unfinished[index] = Completion(index, job, detokenizer)
            self._link.start(job)

    def fail(self, error: RequestError) -> None:
        self.close()
        for completion in self._unfinished.values():
            completion.job.fail(error)

    def close(self) -> None:
        """Free whatever the engine still holds for this call."""
        for completion in self._unfinished.values():
            self._link.cancel(completion.job)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[GenerateResponse]:
        while self._unfinished:
            await self._news.wait()
            self._news.clear()
            if pieces := list(self._take_pieces()):
                return pieces
        raise StopAsyncIteration

    def _take_pieces(self) -> Iterator[GenerateResponse]:
        for completion in list(self._unfinished.values()):
            if (output := completion.job.take()) is not None:
                piece = completion.piece(output, self._record)
                if piece.HasField("end"):
                    del self._unfinished[completion.index]
                    self._link.cancel(completion.job)  # still running, after a stop string
                yield piece


def _seeds(request: GenerateRequest) -> list[int]:
    """The seed is drawn here, not in the engine, so that the request can be resumed."""
    params = request.params
    first = params.seed if params.HasField("seed") else secrets.randbits(52)
    return [(first + offset) % 2**64 for offset in range(request.n or 1)]
