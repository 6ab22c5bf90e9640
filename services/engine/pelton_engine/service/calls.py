"""The calls of EngineService."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from pelton.v1 import engine_pb2, engine_pb2_grpc
from pelton_common.errors import Code, RequestError
from pelton_common.serving import abort
from pelton_engine.options import ServiceOptions
from pelton_engine.service.dispatcher import Dispatcher
from pelton_engine.service.stream import Stream

# A burst goes to the loop in pieces, so that the device starts while the rest is checked.
_PIECE_COMMANDS = 32
_PIECE_TOKENS = 8192

Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger(__name__)


class EngineService(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, options: ServiceOptions) -> None:
        self._options = options
        self._dispatcher: Dispatcher | None = None
        self._why_closed = "the engine is still loading"
        self._streams: set[Stream] = set()

    def open(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def close(self, reason: str) -> None:
        self._dispatcher, self._why_closed = None, reason
        for stream in self._streams:
            stream.fail(RequestError(reason, Code.UNAVAILABLE))

    async def GetEngineInfo(
        self, request: engine_pb2.GetEngineInfoRequest, context: Context
    ) -> engine_pb2.GetEngineInfoResponse:
        return (await self._ready_dispatcher(context)).info()

    async def GenerateTokens(  # type: ignore[override]  # the stubs don't know context.write
        self, requests: AsyncIterator[engine_pb2.GenerateTokensRequest], context: Context
    ) -> None:
        dispatcher = await self._ready_dispatcher(context)
        stream = Stream(self._options.max_unread_tokens, dispatcher.abandon)
        self._streams.add(stream)
        reader = asyncio.create_task(_read_commands(requests, stream, dispatcher))
        try:
            await context.send_initial_metadata(())
            while (response := await stream.next_response()) is not None:
                await context.write(response)
        except grpc.aio.InternalError:  # the caller went away during a write
            return
        finally:
            reader.cancel()
            self._streams.discard(stream)
            dispatcher.abandon(stream)
        if stream.error:
            await abort(context, stream.error)

    async def _ready_dispatcher(self, context: Context) -> Dispatcher:
        if self._dispatcher is None:
            await abort(context, RequestError(self._why_closed, Code.UNAVAILABLE))
        return self._dispatcher


async def _read_commands(
    requests: AsyncIterator[engine_pb2.GenerateTokensRequest],
    stream: Stream,
    dispatcher: Dispatcher,
) -> None:
    try:
        async for request in requests:
            for piece in _pieces(request):
                if stream.error:
                    return
                dispatcher.apply(stream, piece)
                await asyncio.sleep(0)
        stream.end_commands()
    except RequestError as error:
        stream.fail(error)
    except DecodeError:
        stream.fail(RequestError("a message is not a valid GenerateTokensRequest"))
    except Exception:
        log.exception("a stream's commands could not be handled")
        stream.fail(RequestError("the engine failed to handle a command", Code.INTERNAL))


def _pieces(request: engine_pb2.GenerateTokensRequest) -> Iterator[list[engine_pb2.Command]]:
    piece, tokens = [], 0
    for command in request.commands:
        piece.append(command)
        tokens += len(command.start.prompt_ids)
        if len(piece) == _PIECE_COMMANDS or tokens >= _PIECE_TOKENS:
            yield piece
            piece, tokens = [], 0
    if piece:
        yield piece
