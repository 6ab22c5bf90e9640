"""The completions of one call, as a stream of pieces."""

import asyncio
import io
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.engine_pb2 import GetEngineInfoResponse, Output
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton_common.errors import RequestError
from pelton_tokenizer.engine_client.job import Call, Job, Weights
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.limits import check_copies, fit_logprobs
from pelton_tokenizer.telemetry.record import CallRecord
from pelton_tokenizer.text.detokenizer import Detokenizer
from pelton_tokenizer.text.prompts import Prompt
from pelton_tokenizer.text.vocabulary import Vocabulary

_TURN_SECONDS = 0.005  # then other calls have the event loop


@dataclass(slots=True)
class PromptScores:
    """The first of a prompt's completions has it scored, and the others wait for that."""

    completions: range
    known: GenerateResponse | None = None


class Completion:
    def __init__(
        self, index: int, job: Job, detokenizer: Detokenizer, scores: PromptScores | None
    ) -> None:
        self.index = index
        self.job = job
        self.scores = scores  # until its first piece has carried them
        self._detokenizer = detokenizer
        self.cached_tokens: int | None = None

    def piece(self, output: Output, record: CallRecord) -> GenerateResponse:
        if self.cached_tokens is None:
            self.cached_tokens = output.cached_tokens or output.end.usage.cached_tokens
            record.started(len(self.job.prompt_ids), self.cached_tokens, output.queue_seconds)
        ending = output.end.reason if output.HasField("end") else None
        piece = self._detokenizer.push(output.token_ids[:], ending)
        piece.index = self.index
        record.generated(len(piece.token_ids))
        if output.logprobs:
            piece.logprobs.MergeFrom(output.logprobs)
            del piece.logprobs[len(piece.token_ids) :]  # those after a stop string
        if self.scores is not None:
            if self.scores.known is None:
                self.scores.known = GenerateResponse(prompt_logprobs=output.prompt_logprobs)
            piece.MergeFrom(self.scores.known)
            self.scores = None
        if piece.HasField("end"):
            piece.end.seed = self.job.seed
            piece.end.usage.prompt_tokens = len(self.job.prompt_ids)
            piece.end.usage.completion_tokens = self._detokenizer.tokens
            piece.end.usage.reasoning_tokens = self._detokenizer.reasoning_tokens
            piece.end.usage.cached_tokens = self.cached_tokens
        return piece


class Generation:
    """Each turn of `async for` gives one piece for each of some completions that have news."""

    def __init__(self, link: EngineLink, vocabulary: Vocabulary, record: CallRecord) -> None:
        self.prompts: list[Prompt] = []  # of each completion
        self.cached_tokens: dict[int, int] = {}  # of each completion that has begun
        self._link = link
        self._vocabulary = vocabulary
        self._record = record
        self._unfinished: dict[int, Completion] = {}
        self._with_news: dict[int, None] = {}  # indexes, longest waiting first
        self._news = asyncio.Event()
        self._call: Call | None = None

    @property
    def weights(self) -> Weights:
        """Known once there has been a piece."""
        assert self._call and self._call.weights
        return self._call.weights

    def start(
        self, request: GenerateRequest, prompts: Sequence[Prompt], engine: GetEngineInfoResponse
    ) -> None:
        """Run `request` on each of the prompts. Completions are numbered in that order."""
        call = Call(request.adapter, request.cache_salt, self._record.traceparent)
        self._call = call
        context = engine.max_context
        most_tokens = fit_logprobs(request, [len(prompt.ids) for prompt in prompts], context)
        for prompt in prompts:
            params = SamplingParams()
            params.CopyFrom(request.params)
            if prompt.reply.grammar is not None:
                params.lark_grammar = prompt.reply.grammar.lark
            if params.HasField("lark_grammar"):  # which may be newly made
                check_copies(params, 0, len(prompts) * (request.n or 1))
            if most_tokens is not None:
                params.max_tokens = min(most_tokens, context - len(prompt.ids))
            self._start_completions(request, prompt, params, call)

    def fail(self, error: RequestError) -> None:
        for completion in self._unfinished.values():
            self._link.cancel(completion.job)
            completion.job.fail(error)

    def close(self) -> None:
        """Free all that is still held for this call, here and in the engine."""
        while self._unfinished:  # jobs refer back to this object, and would wait for a collection
            self._link.cancel(self._unfinished.popitem()[1].job)

    async def whole(self) -> list[GenerateResponse]:
        """Each completion as one piece. They are joined as they come, which takes least memory."""
        joined = [GenerateResponse() for _ in self.prompts]
        texts = [(io.StringIO(), io.StringIO()) for _ in self.prompts]
        async for pieces in self:
            for piece in pieces:
                whole, (text, reasoning) = joined[piece.index], texts[piece.index]
                text.write(piece.text)
                reasoning.write(piece.reasoning)
                piece.text = piece.reasoning = ""
                whole.MergeFrom(piece)
                if piece.HasField("end"):
                    whole.text, whole.reasoning = text.getvalue(), reasoning.getvalue()
        return joined

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[GenerateResponse]:
        while self._unfinished:
            await (asyncio.sleep(0) if self._with_news else self._news.wait())
            if pieces := self._take_pieces():
                return pieces
        raise StopAsyncIteration

    def _start_completions(
        self, request: GenerateRequest, prompt: Prompt, params: SamplingParams, call: Call
    ) -> None:
        seeds, stops = _seeds(request), request.stop[:]
        indexes = range(len(self.prompts), len(self.prompts) + len(seeds))
        scores, unscored = None, params
        if params.HasField("prompt_logprobs"):
            scores, unscored = PromptScores(indexes), SamplingParams()
            unscored.CopyFrom(params)
            unscored.ClearField("prompt_logprobs")
        for index, seed in zip(indexes, seeds, strict=True):
            own = params if index == indexes[0] else unscored
            job = Job(prompt.ids, own, seed, call, partial(self._wake, index), prompt.images)
            detokenizer = Detokenizer(
                self._vocabulary,
                stops,
                params.min_tokens,
                prompt.reply.new_splitter() if prompt.reply.new_splitter else None,
                request.chat.single_tool_call,
                keep_stop=request.keep_stop,
                keep_special=request.keep_special_tokens,
            )
            self._record.add(job.times)
            self.prompts.append(prompt)
            self._unfinished[index] = Completion(index, job, detokenizer, scores)
            self._link.start(job)

    def _wake(self, index: int) -> None:
        self._with_news[index] = None
        self._news.set()

    def _take_pieces(self) -> list[GenerateResponse]:
        self._news.clear()
        pieces, deadline = [], time.monotonic() + _TURN_SECONDS
        for index in list(self._with_news):
            del self._with_news[index]
            if (completion := self._unfinished.get(index)) and (piece := self._take(completion)):
                pieces.append(piece)
                if time.monotonic() > deadline:
                    break
        return pieces

    def _take(self, completion: Completion) -> GenerateResponse | None:
        scores = completion.scores
        if scores is not None and scores.known is None:
            if completion.index != scores.completions[0]:
                return None
            for other in scores.completions[1:]:
                self._wake(other)
        try:
            output = completion.job.take()
        except RequestError as error:
            grammar = self.prompts[completion.index].reply.grammar
            raise grammar.explain(error) if grammar else error from None
        if output is None:
            return None
        piece = completion.piece(output, self._record)
        self.cached_tokens[completion.index] = completion.cached_tokens or 0
        if piece.HasField("end"):
            piece.end.fingerprint, piece.end.weights_version = self.weights
            del self._unfinished[completion.index]
            self._link.cancel(completion.job)  # still running, after a stop string
        return piece


def _seeds(request: GenerateRequest) -> list[int]:
    """The seed is drawn here, not in the engine, so that the request can be resumed."""
    params = request.params
    first = params.seed if params.HasField("seed") else secrets.randbits(52)
    return [first, *(_later_seed(first, index) for index in range(1, request.n))]


def _later_seed(first: int, index: int) -> int:
    """A hash, so that nearby seeds share no completion. It has 53 bits, which JSON keeps exact."""
    return int.from_bytes(sha256(f"{first} {index}".encode()).digest()[:8]) >> 11
