"""TextService and TokenizerService, as adapters over the pipeline."""

import asyncio
from typing import Any

import grpc

from pelton.v1 import text_pb2_grpc, tokenizer_pb2_grpc
from pelton.v1.text_pb2 import GenerateRequest, GenerateResponse
from pelton.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
)
from pelton_common.errors import RequestError
from pelton_common.serving import abort
from pelton_common.tracing import Tracer
from pelton_tokenizer.pipeline import Pipeline
from pelton_tokenizer.record import CallRecord, request_id

TEXT_SERVICE, TOKENIZER_SERVICE = "pelton.v1.TextService", "pelton.v1.TokenizerService"


def add_services(server: grpc.aio.Server, pipeline: Pipeline, tracer: Tracer) -> None:
    # Any: the generated signatures know no handler that writes its own replies.
    services: Any = _Services(pipeline, tracer)
    text_pb2_grpc.add_TextServiceServicer_to_server(services, server)
    tokenizer_pb2_grpc.add_TokenizerServiceServicer_to_server(services, server)


class _Services:
    def __init__(self, pipeline: Pipeline, tracer: Tracer) -> None:
        self._pipeline = pipeline
        self._tracer = tracer

    async def Generate(self, request: GenerateRequest, context: Any) -> None:
        headers = dict(context.invocation_metadata())
        id = request_id(headers.get("x-request-id", ""))
        context.set_trailing_metadata((("x-request-id", id),))
        try:
            with CallRecord("grpc", id, headers.get("traceparent", ""), self._tracer) as record:
                async with self._pipeline.generate([request], record) as generation:
                    async for pieces in generation:
                        await _write(context, pieces)
        except RequestError as error:
            await abort(context, error)

    async def Tokenize(self, request: TokenizeRequest, context: Any) -> TokenizeResponse:
        try:
            if (field := request.WhichOneof("input")) is None:
                raise RequestError("the request has no input: set prompt or chat")
            ids = await self._pipeline.tokenize(GenerateRequest(**{field: getattr(request, field)}))
        except RequestError as error:
            await abort(context, error)
        return TokenizeResponse(token_ids=ids)

    async def Detokenize(self, request: DetokenizeRequest, context: Any) -> DetokenizeResponse:
        try:
            text = await self._pipeline.detokenize(request.token_ids, request.keep_special_tokens)
        except RequestError as error:
            await abort(context, error)
        return DetokenizeResponse(text=text)


async def _write(context: Any, pieces: list[GenerateResponse]) -> None:
    try:
        for piece in pieces:
            await context.write(piece)
    except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the caller left during the write
        raise asyncio.CancelledError from None
