"""What the gRPC and HTTP adapters call: check, tokenize, generate, detokenize."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import TypeVar

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import GenerateRequest
from pelton_common.errors import Code, RequestError
from pelton_common.retrieval import EMBED, GENERATE, RERANK
from pelton_tokenizer.chat.grammar.allowed_tokens import allowed_tokens_grammar
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.generation import Generation
from pelton_tokenizer.limits import (
    MAX_BACKLOG_BYTES,
    MAX_PREDICTED_TOKENS,
    MAX_PREDICTION_CHARS,
    MAX_REQUEST_BYTES,
    MAX_TOKENIZED,
    check_limit,
    check_request,
)
from pelton_tokenizer.media.intake import ImageIntake
from pelton_tokenizer.media.limits import MAX_BODY_BYTES
from pelton_tokenizer.media.picture import Picture
from pelton_tokenizer.media.processor import ANY_TOKENS
from pelton_tokenizer.media.sources import has_images
from pelton_tokenizer.options import TokenizerOptions
from pelton_tokenizer.retrieval.call import PoolingCall
from pelton_tokenizer.telemetry.record import CallRecord
from pelton_tokenizer.text.prompts import PromptBuilder

T = TypeVar("T")
C = TypeVar("C", Generation, PoolingCall)

_INLINE_BYTES = 1024  # about a millisecond of work: less than a thread would add under load
_HUGE_BYTES = 256 << 10
_COLLECT_SECONDS = 0.5
IMAGE_BYTES_PER_BYTE = 32  # a file is only copied, so this many of its bytes cost as one of text
_WAYS_IN = {
    GENERATE: "/v1/chat/completions, /v1/completions or Generate",
    EMBED: "/v1/embeddings or Embed",
    RERANK: "/v1/rerank, /score or Rerank",
}


class Pipeline:
    def __init__(self, prompts: PromptBuilder, link: EngineLink, options: TokenizerOptions) -> None:
        self.prompts = prompts
        self.vocabulary = prompts.vocabulary
        self.link = link
        self.images = ImageIntake(options.allowed_media_domains)
        self.max_chat_bytes = MAX_BODY_BYTES if prompts.placer else MAX_REQUEST_BYTES
        self.leaving = False  # set: not ready, though calls are taken until `drain`
        self._options = options
        self._draining = False
        self._open: set[Generation | PoolingCall] = set()
        self._idle = asyncio.Event()
        # Huge inputs queue apart, so that ordinary ones never wait behind them.
        self._threads, self._huge_thread = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        self._backlog_bytes = 0
        self._collection: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> bool:
        return self.link.ready and not self.leaving

    @property
    def sees_images(self) -> bool:
        """With no engine yet, the checkpoint decides."""
        return self.prompts.placer is not None and self._max_image_tokens > 0

    @property
    def _max_image_tokens(self) -> int:
        return self.link.info.max_image_tokens if self.link.info else ANY_TOKENS

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[GenerateRequest], record: CallRecord
    ) -> AsyncIterator[Generation]:
        """Start the completions of requests that differ only in input. Leaving cancels them."""
        self.require(GENERATE)
        first = requests[0]
        check_request(first, len(requests))
        self._fill_in_defaults(first.params)
        first.stop.extend(() if first.params.ignore_eos else self._options.checkpoint_stops)
        generation = Generation(self.link, self.vocabulary, record)
        with ExitStack() as held, self.opened(generation):
            engine = await self.link.wait_ready()
            if first.adapter and first.adapter not in await self.link.adapters(first.adapter):
                message = f"adapter is {first.adapter[:200]!r}, but none of that name is loaded"
                raise RequestError(message, Code.NOT_FOUND)
            pictures = await self._pictures(first, held)
            wanted = takewhile(lambda _: generation in self._open, requests)  # until a cancel
            prompts = await self.compute(
                sum(len(request.prompt) or request.chat.ByteSize() for request in requests),
                lambda: [self.prompts.build(each, engine.max_context, pictures) for each in wanted],
            )
            record.left_out.update(*(prompt.reply.left_out for prompt in prompts))
            self._fit_max_tokens(first, min((p.room for p in prompts), default=engine.max_context))
            if ids := first.allowed_token_ids:
                if first.params.WhichOneof("constraint") or prompts[0].reply.grammar:
                    raise RequestError(
                        "allowed_token_ids cannot be combined with a constraint, a forced or "
                        "strict tool, or a budget of reasoning"
                    )
                write = partial(allowed_tokens_grammar, ids, engine.vocab_size)
                first.params.lark_grammar = await self.compute(len(ids), write)
            if first.prediction:
                await self._tokenize_prediction(first, len(requests), engine.max_context)
            generation.start(first, prompts, engine)
            yield generation

    def require(self, task: str) -> None:
        if task != (own := self.prompts.task):
            message = f"this model does not {task}, it {own}s: use {_WAYS_IN[own]}"
            raise RequestError(message, Code.FAILED_PRECONDITION)

    @contextmanager
    def opened(self, call: C) -> Iterator[C]:
        """A drain waits for it. Leaving cancels what it has in the engine."""
        if self._draining:
            raise _shutting_down()
        self._open.add(call)
        try:
            yield call
        finally:
            call.close()
            self._open.remove(call)
            if self._draining and not self._open:
                self._idle.set()

    async def tokenize(self, request: GenerateRequest) -> Sequence[int]:
        with ExitStack() as held:
            build = partial(self.prompts.build, request, None, await self._pictures(request, held))
            return (await self.compute(request.ByteSize(), build)).ids

    async def detokenize(self, ids: Sequence[int], keep_special: bool) -> str:
        check_limit("the number of tokens", len(ids), MAX_TOKENIZED)
        return await self.compute(
            len(ids), lambda: self.vocabulary.decode(ids, keep_special=keep_special)
        )

    async def parse(self, size: int, work: Callable[[], T]) -> T:
        """As `compute`, for parsing, which is far cheaper than tokenizing."""
        return work() if size <= 32 * _INLINE_BYTES else await self.compute(size, work)

    async def compute(self, size: int, work: Callable[[], T]) -> T:
        """Do work on about `size` bytes without holding up the streams."""
        if size <= _INLINE_BYTES:
            return work()
        limit = MAX_BACKLOG_BYTES // 2 if size > _HUGE_BYTES else MAX_BACKLOG_BYTES
        if self._backlog_bytes > limit:
            raise RequestError(
                f"overloaded: more than {limit >> 20} MiB of input is waiting; try again",
                Code.RESOURCE_EXHAUSTED,
            )
        threads = self._huge_thread if size > _HUGE_BYTES else self._threads
        self._backlog_bytes += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._backlog_bytes -= size
            if size > _HUGE_BYTES:
                self._collect_soon()

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give the open ones this long to finish, then end them UNAVAILABLE."""
        self._draining = True
        if self._open:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)
        for call in self._open:
            call.fail(_shutting_down())

    async def _pictures(self, request: GenerateRequest, held: ExitStack) -> list[Picture]:
        """Takes them out of the request. Their bytes count as held until `held` closes."""
        if not has_images(request.chat):
            return []
        placer, why = self.prompts.placer, self.prompts.why_no_images
        if placer is None or not self.sees_images:
            why = "the engine has no vision tower, as with --language-model-only" if placer else why
            raise RequestError(f"the chat has images, but {why}: send it without them")
        count = held.enter_context(self.images.holding())
        return await self.images.read(request, placer.processor, self._max_image_tokens, count)

    def _fill_in_defaults(self, params: SamplingParams) -> None:
        options = self._options
        if options.default_temperature is not None and not params.HasField("temperature"):
            params.temperature = options.default_temperature
        given = {field.name for field, _ in params.ListFields()}
        for name, value in options.override_generation_config.items():
            if name != "max_new_tokens" and name not in given:
                setattr(params, name, value)
        if options.default_logprobs != "raw" and not params.HasField("logprobs_after_temperature"):
            params.logprobs_after_temperature = True

    def _fit_max_tokens(self, request: GenerateRequest, room: int) -> None:
        params, most = (
            request.params,
            self._options.override_generation_config.get("max_new_tokens"),
        )
        if params.HasField("max_tokens"):
            params.max_tokens = min(params.max_tokens, most or room, room)
        elif most:
            params.max_tokens = min(most, room)

    async def _tokenize_prediction(
        self, request: GenerateRequest, prompts: int, max_context: int
    ) -> None:
        """It is only a hint, so what is too much is left out and not refused."""
        text = request.prediction[:MAX_PREDICTION_CHARS]
        ids = await self.compute(len(text), partial(self.vocabulary.encode, text, add_start=False))
        share = MAX_PREDICTED_TOKENS // (prompts * (request.n or 1))
        request.params.predicted_token_ids[:] = ids[: min(share, max_context)]

    def _collect_soon(self) -> None:
        """A refusal's traceback holds its input in a cycle, which an idle worker never collects."""
        if self._collection is not None:
            self._collection.cancel()
        self._collection = asyncio.get_running_loop().call_later(_COLLECT_SECONDS, gc.collect)


def _shutting_down() -> RequestError:
    return RequestError("the server is shutting down: try again", Code.UNAVAILABLE)
