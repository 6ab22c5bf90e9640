"""The HTTP routes, as adapters over the pipeline."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from pelton.v1.text_pb2 import GenerateResponse
from pelton_common.access import Access
from pelton_common.errors import Code, RequestError
from pelton_common.tracing import Tracer
from pelton_tokenizer import metrics
from pelton_tokenizer.http.body import Body, JsonObject
from pelton_tokenizer.http.exchange import JSON, Exchange, HttpError
from pelton_tokenizer.http.openai.body import GenerationBody
from pelton_tokenizer.http.openai.chat import ChatBody, ChatReply
from pelton_tokenizer.http.openai.completions import CompletionBody, CompletionReply
from pelton_tokenizer.http.openai.reply import Reply
from pelton_tokenizer.http.openai.tokens import DetokenizeBody, TokenizeBody
from pelton_tokenizer.options import TokenizerOptions
from pelton_tokenizer.pipeline import Pipeline
from pelton_tokenizer.record import CallRecord

B = TypeVar("B", bound=Body)
Handler = Callable[[Exchange], Awaitable[None]]


def create_app(pipeline: Pipeline, tracer: Tracer, options: TokenizerOptions) -> ASGIApp:
    api = _Api(pipeline, tracer, options.served_name or options.model)
    guarded = [
        ("POST", "/v1/chat/completions", api.chat),
        ("POST", "/v1/completions", api.complete),
        ("GET", "/v1/models", api.list_models),
        ("GET", "/v1/models/{name:path}", api.show_model),
        ("POST", "/tokenize", api.tokenize),
        ("POST", "/detokenize", api.detokenize),
        ("GET", "/tokenizer_info", api.show_tokenizer),
        ("GET", "/metrics", api.scrape),
    ]
    routes = [Route(path, _Endpoint(method, h, options.access)) for method, path, h in guarded]
    routes.append(Route("/health", _Endpoint("GET", api.health, Access())))
    return Router(routes, default=_Endpoint(None, _no_route, options.access))


@dataclass(frozen=True, slots=True)
class _Endpoint:
    method: str | None
    handler: Handler
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def check_and_handle(exchange: Exchange) -> None:
            self.access.check(exchange.headers.get("authorization", "").encode("latin-1"))
            if self.method not in (None, scope["method"].replace("HEAD", "GET")):
                raise HttpError(f"this route takes {self.method}", status=405)
            await self.handler(exchange)

        await Exchange(scope, receive, send).handle(check_and_handle)


async def _no_route(exchange: Exchange) -> None:
    raise HttpError("no such route: OpenAI's clients need a base URL ending in /v1", Code.NOT_FOUND)


class _Api:
    def __init__(self, pipeline: Pipeline, tracer: Tracer, model: str) -> None:
        self._pipeline = pipeline
        self._tracer = tracer
        self._model = model
        self._started = int(time.time())

    async def chat(self, exchange: Exchange) -> None:
        await self._generate(exchange, ChatBody, ChatReply)

    async def complete(self, exchange: Exchange) -> None:
        await self._generate(exchange, CompletionBody, CompletionReply)

    async def list_models(self, exchange: Exchange) -> None:
        await exchange.send_json({"object": "list", "data": [self._model_card()]})

    async def show_model(self, exchange: Exchange) -> None:
        self._check_model(exchange.path_params["name"])
        await exchange.send_json(self._model_card())

    async def tokenize(self, exchange: Exchange) -> None:
        body, size = await self._read(exchange, TokenizeBody)
        request = await self._pipeline.compute(size, body.request)
        ids = await self._pipeline.tokenize(request, body.add_special_tokens)
        await exchange.send_json({"count": len(ids), "max_model_len": self._context, "tokens": ids})

    async def detokenize(self, exchange: Exchange) -> None:
        body, _ = await self._read(exchange, DetokenizeBody)
        await exchange.send_json({"prompt": await self._pipeline.detokenize(body.tokens, True)})

    async def show_tokenizer(self, exchange: Exchange) -> None:
        template = self._pipeline.prompts.template
        source = template.source if template else None
        await exchange.send_json(self._pipeline.vocabulary.named_tokens | {"chat_template": source})

    async def health(self, exchange: Exchange) -> None:
        if not self._pipeline.ready:
            raise RequestError("not serving: no engine, or shutting down", Code.UNAVAILABLE)
        await exchange.send_json({"status": "serving"})

    async def scrape(self, exchange: Exchange) -> None:
        text = await asyncio.to_thread(metrics.scrape, await self._pipeline.link.fetch_info())
        await exchange.send(text, "text/plain; version=0.0.4; charset=utf-8")

    async def _generate(
        self, exchange: Exchange, body_type: type[GenerationBody], reply_type: type[Reply]
    ) -> None:
        pipeline = self._pipeline
        traceparent = exchange.headers.get("traceparent", "")
        with CallRecord("http", exchange.id, traceparent, self._tracer) as record:
            body, size = await self._read(exchange, body_type)
            self._check_model(body.model or self._model)
            requests = await pipeline.compute(size, body.requests)
            async with pipeline.generate(requests, record) as generation:
                prompt_ids = generation.prompt_ids
                reply = reply_type(body, exchange.id, self._model, pipeline.vocabulary, prompt_ids)
                if body.stream:
                    async for pieces in generation:
                        await exchange.send_events(await _encode(pieces, reply.chunks))
                    await exchange.send_events(map(JSON.encode, reply.last_chunks()), last=True)
                else:
                    pieces = [piece async for pieces in generation for piece in pieces]
                    [whole] = await _encode(pieces, lambda pieces: [reply.whole(pieces)])
                    await exchange.send(whole.encode(), "application/json")

    async def _read(self, exchange: Exchange, body_type: type[B]) -> tuple[B, int]:
        """Return the body, and its weight as work: parsing is far cheaper than tokenizing."""
        raw = await exchange.read_body()
        size = len(raw) // 32
        return await self._pipeline.compute(size, lambda: body_type.parse(raw)), size

    def _check_model(self, name: str) -> None:
        if name != self._model:
            message = f"model is {name[:200]!r}, but this server has only {self._model!r}"
            raise HttpError(message, Code.NOT_FOUND, param="model")

    @property
    def _context(self) -> int | None:
        info = self._pipeline.link.info
        return info.max_context if info else None

    def _model_card(self) -> JsonObject:
        return {
            "id": self._model,
            "object": "model",
            "created": self._started,
            "owned_by": "pelton",
            "root": self._model,
            "max_model_len": self._context,
        }


async def _encode(
    pieces: list[GenerateResponse],
    render: Callable[[list[GenerateResponse]], Iterable[JsonObject]],
) -> list[str]:
    """Render pieces as JSON. Long runs of log probabilities must not hold up other streams."""
    positions = sum(len(piece.logprobs) + len(piece.prompt_logprobs) for piece in pieces)
    if positions <= 64:
        return [JSON.encode(content) for content in render(pieces)]
    # `iterencode` is slower, but unlike `encode` it lets go of the GIL.
    encode = JSON.encode if positions < 4096 else lambda content: "".join(JSON.iterencode(content))
    return await asyncio.to_thread(lambda: [encode(content) for content in render(pieces)])
