"""The HTTP routes, as adapters over the pipeline."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from pelton_common.access import Access
from pelton_common.errors import Code, RequestError
from pelton_common.tracing import Tracer
from pelton_tokenizer.api.http import retrieval
from pelton_tokenizer.api.http.body import Body, JsonObject
from pelton_tokenizer.api.http.control import ControlRoutes
from pelton_tokenizer.api.http.dialect import CallBody, Reply
from pelton_tokenizer.api.http.exchange import Exchange, HttpError, Style
from pelton_tokenizer.api.http.inline_files import InlineFiles
from pelton_tokenizer.api.http.messages.body import CountBody, MessagesBody
from pelton_tokenizer.api.http.messages.errors import ANTHROPIC
from pelton_tokenizer.api.http.messages.reply import MessagesReply
from pelton_tokenizer.api.http.openai.chat import ChatBody, ChatReply
from pelton_tokenizer.api.http.openai.completions import CompletionBody, CompletionReply
from pelton_tokenizer.api.http.openai.tokens import DetokenizeBody, TokenizeBody
from pelton_tokenizer.api.http.parts import WithParts
from pelton_tokenizer.api.http.responses.body import ResponsesBody
from pelton_tokenizer.api.http.responses.reply import ResponsesReply
from pelton_tokenizer.generation import Generation
from pelton_tokenizer.options import TokenizerOptions
from pelton_tokenizer.pipeline import IMAGE_BYTES_PER_BYTE, Pipeline
from pelton_tokenizer.telemetry import metrics
from pelton_tokenizer.telemetry.record import CallRecord

B = TypeVar("B", bound=Body)
Handler = Callable[[Exchange], Awaitable[None]]

_KEEP_ALIVE_SECONDS = 2.0  # a call is held until it is whole, and proxies drop a quiet stream
_STYLES = {
    "/v1/responses": Style(typed_events=True),
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
}
_OPENAI = Style()


def create_app(pipeline: Pipeline, tracer: Tracer, options: TokenizerOptions) -> ASGIApp:
    api, control = _Api(pipeline, tracer, options), ControlRoutes(pipeline.link, options)
    guarded: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", api.chat),
        ("POST", "/v1/completions", api.complete),
        ("POST", "/v1/responses", api.respond),
        ("POST", "/v1/messages", api.message),
        ("POST", "/v1/messages/count_tokens", api.count_tokens),
        *(("POST", path, partial(api.retrieve, body)) for path, body in retrieval.ROUTES.items()),
        ("GET", "/v1/models", api.list_models),
        ("GET", "/v1/models/{name:path}", api.show_model),
        ("POST", "/tokenize", api.tokenize),
        ("POST", "/detokenize", api.detokenize),
        ("GET", "/tokenizer_info", api.show_tokenizer),
        ("GET", "/metrics", api.scrape),
        ("GET", "/version", api.show_version),
        ("GET", "/server_info", control.show_server),
    ]
    changes = [
        ("POST", "/update_weights", control.update_weights),
        ("POST", "/v1/load_lora_adapter", control.load_adapter),
        ("POST", "/v1/unload_lora_adapter", control.unload_adapter),
        ("POST", "/pause", control.pause),
        ("POST", "/resume", control.resume),
    ]
    routes = [Route(path, _Endpoint(method, h, options.access)) for method, path, h in guarded]
    routes += [
        Route(path, _Endpoint(method, h, options.access, True)) for method, path, h in changes
    ]
    routes.append(Route("/health", _Endpoint("GET", api.health, Access())))
    return _app(routes, _Endpoint(None, _no_route, options.access), options)


def create_metrics_app(pipeline: Pipeline, tracer: Tracer, options: TokenizerOptions) -> ASGIApp:
    """For scrapers that find pods by their annotations, and so have no key to send."""
    api = _Api(pipeline, tracer, options)
    handlers = {"/metrics": api.scrape, "/health": api.health}
    routes = [Route(path, _Endpoint("GET", h, Access())) for path, h in handlers.items()]
    return _app(routes, _Endpoint(None, _not_metrics, Access()), options)


def _app(routes: list[Route], default: ASGIApp, options: TokenizerOptions) -> ASGIApp:
    router = Router(routes, redirect_slashes=False, default=default)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"  # a redirect would come before the key
        await router(scope, receive, send)

    shared = CORSMiddleware(
        app,
        allow_origins=options.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["retry-after", "x-request-id", "x-weights-version"],
    )
    refuse = _Endpoint(None, _refuse_origin, Access())

    async def by_origin(scope: Scope, receive: Receive, send: Send) -> None:
        """CORS only keeps a page from reading the reply. A browser sends a plain POST unasked."""
        origin = Headers(scope=scope).get("origin")
        if origin is None:
            await app(scope, receive, send)
        else:
            await (shared if shared.is_allowed_origin(origin) else refuse)(scope, receive, send)

    return by_origin


@dataclass(frozen=True, slots=True)
class _Endpoint:
    method: str | None
    handler: Handler
    access: Access
    changes: bool = False  # what is served

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def check_and_handle(exchange: Exchange) -> None:
            self._check_key(exchange.headers)
            if self.method not in (None, scope["method"].replace("HEAD", "GET")):
                raise HttpError(f"this route takes {self.method}", status=405)
            await self.handler(exchange)

        style = _STYLES.get(scope["path"], _OPENAI)
        await Exchange(scope, receive, send, style).handle(check_and_handle)

    def _check_key(self, headers: Headers) -> None:
        """Anthropic's clients send it in x-api-key, some with another key as a bearer's."""
        given = (headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}")
        self.access.check(*(each.encode("latin-1") for each in given), changes=self.changes)


async def _refuse_origin(exchange: Exchange) -> None:
    origin = exchange.headers["origin"][:200]
    message = f"the origin {origin!r} is not among the server's --cors-origins"
    raise HttpError(message, Code.PERMISSION_DENIED)


async def _no_route(exchange: Exchange) -> None:
    path = exchange.path
    misplaced = not path.startswith("/v1/") or path.startswith("/v1/v1/")
    hint = ": OpenAI's clients need a base URL ending in /v1, Anthropic's one without"
    raise HttpError(f"pelton has no route {path[:200]!r}{hint * misplaced}", Code.NOT_FOUND)


async def _not_metrics(exchange: Exchange) -> None:
    raise HttpError("the --metrics-port has only /metrics and /health", Code.NOT_FOUND)


def _name_version(exchange: Exchange, generation: Generation) -> None:
    exchange.reply_headers["x-weights-version"] = str(generation.weights.version)


class _Api:
    def __init__(self, pipeline: Pipeline, tracer: Tracer, options: TokenizerOptions) -> None:
        self._pipeline = pipeline
        self._tracer = tracer
        self._model, self._names = options.model_name, options.model_names
        self._splits_reasoning = options.reasoning_format != "none"
        self._started = int(time.time())

    async def chat(self, exchange: Exchange) -> None:
        await self._generate(exchange, ChatBody, ChatReply)

    async def complete(self, exchange: Exchange) -> None:
        await self._generate(exchange, CompletionBody, CompletionReply)

    async def respond(self, exchange: Exchange) -> None:
        await self._generate(exchange, ResponsesBody, ResponsesReply)

    async def message(self, exchange: Exchange) -> None:
        await self._generate(exchange, MessagesBody, MessagesReply)

    async def retrieve(self, body_type: type[retrieval.RetrievalBody], exchange: Exchange) -> None:
        with self._record(exchange) as record:
            self._pipeline.require(body_type.task)
            body, size = await self._read(exchange, body_type)
            await self._adapter_of(body.model)
            reply = await body.answer(self._pipeline, size, record)
            await exchange.send_json({"id": exchange.id, "model": self._model, **reply})

    async def count_tokens(self, exchange: Exchange) -> None:
        body, size = await self._read(exchange, CountBody)
        await self._adapter_of(body.model)
        [request] = await self._pipeline.parse(size, body.requests)
        ids = await self._pipeline.tokenize(request)
        await exchange.send_json({"input_tokens": len(ids)})

    async def list_models(self, exchange: Exchange) -> None:
        names = [*self._names, *await self._pipeline.link.adapters()]
        await exchange.send_json({"object": "list", "data": list(map(self._model_card, names))})

    async def show_model(self, exchange: Exchange) -> None:
        await self._adapter_of(name := exchange.path_params["name"])
        await exchange.send_json(self._model_card(name or self._model))

    async def tokenize(self, exchange: Exchange) -> None:
        body, size = await self._read(exchange, TokenizeBody)
        request = await self._pipeline.parse(size, body.request)
        ids = await self._pipeline.tokenize(request)
        counts = {"count": len(ids), "max_model_len": self._context}
        await exchange.send_json({**counts, "tokens": iter(ids)})

    async def detokenize(self, exchange: Exchange) -> None:
        body, _ = await self._read(exchange, DetokenizeBody)
        text = await self._pipeline.detokenize(body.tokens, not body.skip_special_tokens)
        await exchange.send_json({"prompt": text})

    async def show_tokenizer(self, exchange: Exchange) -> None:
        template = self._pipeline.prompts.template
        source = template.source if template else None
        await exchange.send_json(self._pipeline.vocabulary.named_tokens | {"chat_template": source})

    async def show_version(self, exchange: Exchange) -> None:
        await exchange.send_json({"version": await asyncio.to_thread(version, "pelton")})

    async def health(self, exchange: Exchange) -> None:
        exchange.logs_refusal = False
        if not self._pipeline.ready:
            message = "not serving: no engine, no weights, or shutting down"
            raise RequestError(message, Code.UNAVAILABLE)
        await exchange.send_json({"status": "serving"})

    async def scrape(self, exchange: Exchange) -> None:
        text = await asyncio.to_thread(metrics.scrape, await self._pipeline.link.fetch_info())
        await exchange.send(text, "text/plain; version=0.0.4; charset=utf-8")

    async def _generate(
        self, exchange: Exchange, body_type: type[CallBody], reply_type: type[Reply]
    ) -> None:
        pipeline = self._pipeline
        with self._record(exchange) as record:
            body, size = await self._read(exchange, body_type)
            adapter = await self._adapter_of(body.model)
            requests = await pipeline.parse(size, body.requests)
            record.left_out |= body.left_out
            requests[0].adapter, model = adapter, adapter or self._model
            if requests[0].HasField("chat") and not requests[0].chat.HasField("split_reasoning"):
                requests[0].chat.split_reasoning = self._splits_reasoning
            async with pipeline.generate(requests, record) as generation:
                reply = reply_type(body, exchange.id, model, pipeline.vocabulary, generation)
                if body.stream:
                    exchange.failure_events = reply.failure_chunks
                    async for pieces in generation:
                        _name_version(exchange, generation)
                        await exchange.send_events(reply.chunks(pieces))
                        if exchange.quiet_seconds > _KEEP_ALIVE_SECONDS:
                            await exchange.send_events([reply.idle_chunk(pieces[0].index)])
                    await exchange.send_events(reply.last_chunks(), last=True)
                else:
                    completions = await generation.whole()
                    _name_version(exchange, generation)
                    await exchange.send_json(reply.whole(completions))

    def _record(self, exchange: Exchange) -> CallRecord:
        exchange.logs_refusal = False  # its record does
        traceparent = exchange.headers.get("traceparent", "")
        return CallRecord("http", exchange.id, traceparent, self._tracer)

    async def _read(self, exchange: Exchange, body_type: type[B]) -> tuple[B, int]:
        """Return the body, and its size as a measure of work."""
        pipeline = self._pipeline
        if not (pipeline.prompts.placer and issubclass(body_type, WithParts)):
            raw = await exchange.read_body()
            return await pipeline.parse(len(raw), lambda: body_type.parse(raw)), len(raw)
        count = exchange.held.enter_context(pipeline.images.holding())
        raw = await exchange.read_body(pipeline.max_chat_bytes, count)
        size = len(raw) // IMAGE_BYTES_PER_BYTE
        files = await pipeline.parse(size, lambda: InlineFiles(raw))
        size += len(files.rest)
        body = await pipeline.parse(size, lambda: body_type.parse(files.rest, files.restore))
        body.sees_images = pipeline.sees_images
        return body, size

    async def _adapter_of(self, model: str) -> str:
        """An adapter is asked for as a model of its name."""
        if model in ("", *self._names):
            return ""
        link = self._pipeline.link
        if link.info is None:
            await link.wait_ready()
        if model not in (adapters := await link.adapters(model)):
            names = ", ".join(map(repr, [*self._names, *adapters]))
            message = f"model is {model[:200]!r}, but this server has only {names}"
            raise HttpError(message, Code.NOT_FOUND, param="model")
        return model

    @property
    def _context(self) -> int | None:
        info = self._pipeline.link.info
        return info.max_context if info else None

    def _model_card(self, name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "pelton",
            "root": self._model,
            "parent": None if name in self._names else self._model,
            "max_model_len": self._context,
        }
