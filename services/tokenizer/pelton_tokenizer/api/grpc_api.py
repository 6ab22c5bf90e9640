"""The gRPC services, as adapters over the pipeline."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.wrappers_pb2 import BytesValue

from pelton.v1 import control_pb2, engine_pb2
from pelton.v1.retrieval_pb2 import EmbedRequest, EmbedResponse, RerankRequest
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from pelton_common.errors import Code, RequestError
from pelton_common.serving import abort
from pelton_common.tracing import Tracer
from pelton_tokenizer.api.wire_count import count_fields
from pelton_tokenizer.limits import (
    MAX_CONTROL_BYTES,
    MAX_MESSAGE_FIELDS,
    MAX_REQUEST_BYTES,
    check_limit,
)
from pelton_tokenizer.pipeline import IMAGE_BYTES_PER_BYTE, Pipeline
from pelton_tokenizer.retrieval import service as retrieval
from pelton_tokenizer.telemetry.record import CallRecord, request_id
from pelton_tokenizer.telemetry.refusals import note_refusal

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[bytes, bytes]
Handler = Callable[[bytes, Context], Awaitable[bytes | None]]

TEXT_SERVICE, TOKENIZER_SERVICE = "pelton.v1.TextService", "pelton.v1.TokenizerService"
CONTROL_SERVICE, RETRIEVAL_SERVICE = "pelton.v1.ControlService", "pelton.v1.RetrievalService"


def add_services(server: grpc.aio.Server, pipeline: Pipeline, tracer: Tracer) -> None:
    """Handlers parse their own requests: gRPC would answer a malformed one with UNKNOWN."""
    api = _Api(pipeline, tracer)
    controls = control_pb2.DESCRIPTOR.services_by_name["ControlService"].methods_by_name
    unary: dict[str, Handler] = {
        f"/{TOKENIZER_SERVICE}/Tokenize": api.tokenize,
        f"/{TOKENIZER_SERVICE}/Detokenize": api.detokenize,
        **{f"/{CONTROL_SERVICE}/{name}": partial(api.control, name) for name in controls},
    }
    methods: dict[str, Any] = {
        path: grpc.unary_unary_rpc_method_handler(partial(_with_status, handler, path))
        for path, handler in unary.items()
    }
    for name, handler in (("Embed", api.embed), ("Rerank", api.rerank)):
        recorded = partial(_with_status, handler, None)
        methods[f"/{RETRIEVAL_SERVICE}/{name}"] = grpc.unary_unary_rpc_method_handler(recorded)
    generate = partial(_with_status, api.generate, None)
    methods[f"/{TEXT_SERVICE}/Generate"] = grpc.unary_stream_rpc_method_handler(generate)
    server.add_generic_rpc_handlers([_Methods(methods)])


class _Methods(grpc.GenericRpcHandler):
    """It comes after health and reflection, so a method that it lacks is one that nobody has."""

    def __init__(self, methods: dict[str, Any]) -> None:
        self._methods = methods

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        path = handler_call_details.method
        if path not in self._methods:
            note_refusal("grpc", path, RequestError("there is no such method", Code.UNIMPLEMENTED))
        return self._methods.get(path)


class _Api:
    def __init__(self, pipeline: Pipeline, tracer: Tracer) -> None:
        self._pipeline = pipeline
        self._tracer = tracer

    async def generate(self, raw: bytes, context: Context) -> None:
        with self._record(context) as record:
            request = await self._read(GenerateRequest, raw)
            async with self._pipeline.generate([request], record) as generation:
                async for pieces in generation:
                    await _write(context, pieces)

    async def embed(self, raw: bytes, context: Context) -> bytes:
        with self._record(context) as record:
            request = await self._read(EmbedRequest, raw)
            vectors, pooled = await retrieval.embed(self._pipeline, request, record)
            response = EmbedResponse(usage=pooled.usage, fingerprint=pooled.fingerprint)
            for vector in vectors:  # on the wire, packed floats are such bytes
                response.embeddings.add().MergeFromString(
                    BytesValue(value=vector).SerializeToString()
                )
            return response.SerializeToString()

    async def rerank(self, raw: bytes, context: Context) -> bytes:
        with self._record(context) as record:
            request = await self._read(RerankRequest, raw)
            return (await retrieval.rerank(self._pipeline, request, record)).SerializeToString()

    async def tokenize(self, raw: bytes, context: Context) -> bytes:
        request = await self._read(TokenizeRequest, raw)
        if (field := request.WhichOneof("input")) is None:
            raise RequestError("the request has no input: set prompt or chat")
        same = GenerateRequest(prompt=request.prompt)
        if field == "chat":
            same.chat.CopyFrom(request.chat)  # far faster than the constructor, with images
        ids = await self._pipeline.tokenize(same)
        return TokenizeResponse(token_ids=ids).SerializeToString()

    async def detokenize(self, raw: bytes, context: Context) -> bytes:
        request = await self._read(DetokenizeRequest, raw)
        text = await self._pipeline.detokenize(request.token_ids, request.keep_special_tokens)
        return DetokenizeResponse(text=text).SerializeToString()

    async def control(self, method: str, raw: bytes, context: Context) -> bytes:
        check_limit("the size of the message in bytes", len(raw), MAX_CONTROL_BYTES)
        request = _parse(getattr(engine_pb2, f"{method}Request"), raw)
        response: Message = await self._pipeline.link.relay(request)
        return response.SerializeToString()

    def _record(self, context: Context) -> CallRecord:
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        id = request_id(headers.get("x-request-id", ""))
        context.set_trailing_metadata((("x-request-id", id),))
        return CallRecord("grpc", id, headers.get("traceparent", ""), self._tracer)

    async def _read(self, message_type: type[M], raw: bytes) -> M:
        if len(raw) <= MAX_MESSAGE_FIELDS:
            return _parse(message_type, raw)
        # A burst of photos must not count as a backlog of text.
        size = len(raw) // IMAGE_BYTES_PER_BYTE if self._pipeline.prompts.placer else len(raw)
        return await self._pipeline.compute(size, lambda: _count_and_parse(message_type, raw))


async def _with_status(
    handler: Handler, logged_as: str | None, raw: bytes, context: Context
) -> bytes | None:
    try:
        return await handler(raw, context)
    except RequestError as error:
        if logged_as:
            note_refusal("grpc", logged_as, error)
        await abort(context, error)


def _count_and_parse(message_type: type[M], raw: bytes) -> M:
    """The parser holds the GIL, and takes some 100 bytes for a field of two."""
    fields, image_bytes = count_fields(raw, message_type, MAX_MESSAGE_FIELDS)
    if fields > MAX_MESSAGE_FIELDS:
        raise RequestError(f"the message has more than the limit of {MAX_MESSAGE_FIELDS} fields")
    check_limit("the message's size apart from images", len(raw) - image_bytes, MAX_REQUEST_BYTES)
    return _parse(message_type, raw)


def _parse(message_type: type[M], raw: bytes) -> M:
    try:
        return message_type.FromString(raw)
    except DecodeError:
        name = message_type.__name__
        raise RequestError(f"the message is not a valid {name}: is its text UTF-8?") from None


async def _write(context: Context, pieces: list[GenerateResponse]) -> None:
    try:
        for piece in pieces:
            await context.write(piece.SerializeToString())
    except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the caller left during the write
        raise asyncio.CancelledError from None
