"""The blocking client and its asyncio twin."""

import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message

from pelton import many, retrieval
from pelton.addresses import is_local
from pelton.controls import Controls, Info, info_in
from pelton.errors import ADDRESS_CURE, translated
from pelton.errors import Error as Error
from pelton.requests import (
    ChatOptions,
    Messages,
    Options,
    chat_request,
    prompt_request,
    tokenize_request,
)
from pelton.retries import Retries
from pelton.v1.control_pb2_grpc import ControlServiceStub
from pelton.v1.retrieval_pb2 import EmbedRequest, EmbedResponse, Ranked
from pelton.v1.retrieval_pb2_grpc import RetrievalServiceStub
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton.v1.text_pb2_grpc import TextServiceStub
from pelton.v1.tokenizer_pb2 import DetokenizeRequest
from pelton.v1.tokenizer_pb2_grpc import TokenizerServiceStub

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # servers balance connections, so each has its own
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A server that froze or vanished ends its calls UNAVAILABLE, where they would hang.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_MAX_CONNECTIONS = 16  # for many rows: a server spreads connections over its workers, not calls
# grpc.health.v1 on the wire, which spares the client a dependency.
_WATCH_HEALTH, _WHOLE_SERVER, _SERVING = "/grpc.health.v1.Health/Watch", b"", b"\x08\x01"


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translated(error) from None


class _Connection:
    _api: Any  # grpc or grpc.aio

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        """`address` and `api_key` default to PELTON_ADDRESS and PELTON_API_KEY.

        For TLS, pass `grpc.ssl_channel_credentials(...)`.
        """
        address = address or os.environ.get("PELTON_ADDRESS") or _DEFAULT_ADDRESS
        api_key = api_key or os.environ.get("PELTON_API_KEY", "").strip()
        if address.startswith(("http://", "https://")):
            raise ValueError(f"the address {address!r} is a URL: {ADDRESS_CURE}")
        self.address = address
        self._another = partial(AsyncClient, address, api_key=api_key, credentials=credentials)
        # gRPC would send even a call to this machine through https_proxy.
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(address)))]
        if credentials is None:
            self._channel = self._api.insecure_channel(address, options)
        else:
            self._channel = self._api.secure_channel(address, credentials, options)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._text: Any = TextServiceStub(self._channel)
        self._retrieval: Any = RetrievalServiceStub(self._channel)
        self._tokenizer: Any = TokenizerServiceStub(self._channel)
        self._controls: Any = ControlServiceStub(self._channel)

    def _call_generate(self, request: GenerateRequest, timeout: float | None) -> Any:
        return self._text.Generate(request, metadata=self._metadata, timeout=timeout)

    def _call_embed(self, request: EmbedRequest, timeout: float | None) -> Any:
        return self._retrieval.Embed(request, metadata=self._metadata, timeout=timeout)

    def _call_rerank(
        self, query: str, documents: Iterable[str], options: retrieval.RerankOptions
    ) -> Any:
        request, timeout = (
            retrieval.rerank_request(query, documents, options),
            options.get("timeout"),
        )
        return self._retrieval.Rerank(request, metadata=self._metadata, timeout=timeout)

    def _call_tokenize(self, text: Messages) -> Any:
        return self._tokenizer.Tokenize(tokenize_request(text), metadata=self._metadata)

    def _call_detokenize(self, ids: Sequence[int], keep_special_tokens: bool) -> Any:
        request = DetokenizeRequest(token_ids=ids, keep_special_tokens=keep_special_tokens)
        return self._tokenizer.Detokenize(request, metadata=self._metadata)

    def _call_control(self, method: str, request: Message) -> Any:
        return getattr(self._controls, method)(request, metadata=self._metadata)

    def _call_watch(self, timeout: float | None) -> Any:
        watch = self._channel.unary_stream(_WATCH_HEALTH)
        return watch(_WHOLE_SERVER, timeout=timeout, wait_for_ready=True)

    async def _many(
        self,
        call: Callable[..., AsyncGenerator[GenerateResponse, None]],
        inputs: Iterable[Any],
        given: Mapping[str, Any],
    ) -> list[many.Result]:
        """`call` is AsyncClient's generate or chat."""
        options = dict(given)
        concurrency = options.pop("concurrency", many.CONCURRENCY)
        progress = options.pop("progress", True)
        rows = many.pair_with_options(inputs, options.pop("each", None), options)
        async with self._pool(min(len(rows), concurrency)) as pool:
            await call(pool[0], "", **options).aclose()  # a mistake in what the rows share raises
            calls = [
                partial(call, pool[index % len(pool)], input, **own)
                for index, (input, own) in enumerate(rows)
            ]
            retries = Retries(pool[0].wait_until_ready)
            return await many.collect(calls, retries, concurrency, progress)

    async def _embed_many(
        self, requests: Sequence[EmbedRequest], options: retrieval.EmbedOptions
    ) -> list[retrieval.Vector]:
        if not requests:
            return []
        async with self._pool(min(len(requests), retrieval.CONCURRENCY)) as pool:
            sends = [partial(each._embed, timeout=options.get("timeout")) for each in pool]
            retries = Retries(pool[0].wait_until_ready)
            return await retrieval.embed_many(
                requests, sends, retries, options.get("progress", True)
            )

    @asynccontextmanager
    async def _pool(self, size: int) -> AsyncIterator[list["AsyncClient"]]:
        async with AsyncExitStack() as stack:
            count = max(1, min(size, _MAX_CONNECTIONS))
            pool = [await stack.enter_async_context(self._another()) for _ in range(count)]
            await pool[0].tokenize("")  # a wrong address or key raises at once
            yield pool


class Client(_Connection, Controls[Info]):
    """Safe to share between threads. Closing a stream cancels its request."""

    _api = grpc

    def generate(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[GenerateResponse, None, None]:
        """Continue text or token IDs."""
        return self._stream(prompt_request(prompt, options), options.get("timeout"))

    def chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> Generator[GenerateResponse, None, None]:
        """Answer one user message, or a conversation."""
        return self._stream(chat_request(messages, options), options.get("timeout"))

    def generate_many(
        self, prompts: Iterable[str | Sequence[int]], **options: Unpack[many.ManyOptions]
    ) -> list[many.Result]:
        """A result for each prompt, in order."""
        work = self._many(AsyncClient.generate, prompts, options)
        return many.run_to_end(work)

    def chat_many(
        self, conversations: Iterable[Messages], **options: Unpack[many.ManyChatOptions]
    ) -> list[many.Result]:
        work = self._many(AsyncClient.chat, conversations, options)
        return many.run_to_end(work)

    def embed(
        self, texts: Iterable[retrieval.Text], **options: Unpack[retrieval.EmbedOptions]
    ) -> list[retrieval.Vector]:
        """A vector for each text, or list of token IDs, in order. There may be any number."""
        requests = retrieval.embed_requests(texts, options)
        if len(requests) != 1:
            return many.run_to_end(self._embed_many(requests, options))
        with _translated_errors():
            return retrieval.vectors_in(self._call_embed(requests[0], options.get("timeout")))

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[retrieval.RerankOptions]
    ) -> list[Ranked]:
        """Each document's `index` and `score`, best first."""
        with _translated_errors():
            return list(self._call_rerank(query, documents, options).results)

    def tokenize(self, text: Messages) -> list[int]:
        """The IDs of a prompt, or of a list of messages."""
        with _translated_errors():
            return list(self._call_tokenize(text).token_ids)

    def detokenize(self, ids: Sequence[int], *, keep_special_tokens: bool = False) -> str:
        with _translated_errors():
            return str(self._call_detokenize(ids, keep_special_tokens).text)

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Return once the server is up and would serve a request."""
        call = self._call_watch(timeout)
        try:
            with _translated_errors():
                if _SERVING not in call:
                    raise _gone()
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _control(self, method: str, request: Message) -> Info:
        with _translated_errors():
            return info_in(self._call_control(method, request))

    def _stream(
        self, request: GenerateRequest, timeout: float | None
    ) -> Generator[GenerateResponse, None, None]:
        call = self._call_generate(request, timeout)
        try:
            with _translated_errors():
                yield from call
        finally:
            call.cancel()


class AsyncClient(_Connection, Controls[Coroutine[Any, Any, Info]]):
    """As Client, for asyncio. Create it inside the event loop that uses it."""

    _api = grpc.aio

    def generate(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._stream(prompt_request(prompt, options), options.get("timeout"))

    def chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._stream(chat_request(messages, options), options.get("timeout"))

    async def generate_many(
        self, prompts: Iterable[str | Sequence[int]], **options: Unpack[many.ManyOptions]
    ) -> list[many.Result]:
        return await self._many(AsyncClient.generate, prompts, options)

    async def chat_many(
        self, conversations: Iterable[Messages], **options: Unpack[many.ManyChatOptions]
    ) -> list[many.Result]:
        return await self._many(AsyncClient.chat, conversations, options)

    async def embed(
        self, texts: Iterable[retrieval.Text], **options: Unpack[retrieval.EmbedOptions]
    ) -> list[retrieval.Vector]:
        requests = retrieval.embed_requests(texts, options)
        if len(requests) != 1:
            return await self._embed_many(requests, options)
        return retrieval.vectors_in(await self._embed(requests[0], options.get("timeout")))

    async def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[retrieval.RerankOptions]
    ) -> list[Ranked]:
        with _translated_errors():
            return list((await self._call_rerank(query, documents, options)).results)

    async def tokenize(self, text: Messages) -> list[int]:
        with _translated_errors():
            return list((await self._call_tokenize(text)).token_ids)

    async def detokenize(self, ids: Sequence[int], *, keep_special_tokens: bool = False) -> str:
        with _translated_errors():
            return str((await self._call_detokenize(ids, keep_special_tokens)).text)

    async def wait_until_ready(self, timeout: float | None = None) -> None:
        call = self._call_watch(timeout)
        try:
            with _translated_errors():
                async for status in call:
                    if status == _SERVING:
                        return
                raise _gone()
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _embed(self, request: EmbedRequest, timeout: float | None) -> EmbedResponse:
        with _translated_errors():
            response: EmbedResponse = await self._call_embed(request, timeout)
            return response

    async def _control(self, method: str, request: Message) -> Info:
        with _translated_errors():
            return info_in(await self._call_control(method, request))

    async def _stream(
        self, request: GenerateRequest, timeout: float | None
    ) -> AsyncGenerator[GenerateResponse, None]:
        call = self._call_generate(request, timeout)
        try:
            with _translated_errors():
                async for piece in call:
                    yield piece
        finally:
            call.cancel()


def _gone() -> Error:
    return Error(grpc.StatusCode.UNAVAILABLE, "the server stopped before it was ready")
