"""The calls of EngineService."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from pelton.v1 import engine_pb2, engine_pb2_grpc
from pelton_common.errors import Code, EngineFailure, RequestError
from pelton_common.serving import abort
from pelton_engine.options import ServiceOptions
from pelton_engine.service.control.plane import ControlPlane
from pelton_engine.service.control.state import StateMachine
from pelton_engine.service.frontend.dispatcher import Dispatcher
from pelton_engine.service.frontend.stream import Stream

# A burst goes to the loop in pieces, so that the device starts while the rest is checked.
_PIECE_COMMANDS = 32
_PIECE_TOKENS = 8192

Context = grpc.aio.ServicerContext[Any, Any]
Info = engine_pb2.GetEngineInfoResponse
Change = Callable[[ControlPlane], Awaitable[None]]
log = logging.getLogger(__name__)


class EngineService(engine_pb2_grpc.EngineServiceServicer):
    def __init__(
        self, options: ServiceOptions, machine: StateMachine, fail: Callable[[Exception], None]
    ) -> None:
        self._options = options
        self._machine = machine
        self._fail = fail
        self._dispatcher: Dispatcher | None = None
        self._control_plane: ControlPlane | None = None
        self._changes: set[asyncio.Task[Info | RequestError]] = set()
        self._why_closed = ""
        self._streams: set[Stream] = set()

    def open(self, dispatcher: Dispatcher, control_plane: ControlPlane | None) -> None:
        self._dispatcher, self._control_plane = dispatcher, control_plane

    def close(self, reason: str) -> None:
        self._dispatcher, self._why_closed = None, reason
        for stream in self._streams:
            stream.fail(RequestError(reason, Code.UNAVAILABLE))
        for task in self._changes:
            task.cancel()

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

    async def UpdateWeights(
        self, request: engine_pb2.UpdateWeightsRequest, context: Context
    ) -> engine_pb2.UpdateWeightsResponse:
        version = request.weights_version if request.HasField("weights_version") else None
        info = await self._change(lambda s: s.update_weights(request.weight_dir, version), context)
        return engine_pb2.UpdateWeightsResponse(info=info)

    async def LoadAdapter(
        self, request: engine_pb2.LoadAdapterRequest, context: Context
    ) -> engine_pb2.LoadAdapterResponse:
        arguments = (request.name, request.folder, request.replace)
        info = await self._change(
            lambda control_plane: control_plane.load_adapter(*arguments), context
        )
        return engine_pb2.LoadAdapterResponse(info=info)

    async def UnloadAdapter(
        self, request: engine_pb2.UnloadAdapterRequest, context: Context
    ) -> engine_pb2.UnloadAdapterResponse:
        info = await self._change(
            lambda control_plane: control_plane.unload_adapter(request.name), context
        )
        return engine_pb2.UnloadAdapterResponse(info=info)

    async def Pause(
        self, request: engine_pb2.PauseRequest, context: Context
    ) -> engine_pb2.PauseResponse:
        info = await self._change(lambda control_plane: control_plane.pause(request.mode), context)
        return engine_pb2.PauseResponse(info=info)

    async def Resume(
        self, request: engine_pb2.ResumeRequest, context: Context
    ) -> engine_pb2.ResumeResponse:
        return engine_pb2.ResumeResponse(info=await self._change(ControlPlane.resume, context))

    async def _change(self, change: Change, context: Context) -> Info:
        dispatcher = await self._ready_dispatcher(context)
        if self._control_plane is None:
            message = "the engine takes no changes: start it with --weights-root DIR"
            await abort(context, RequestError(message, Code.FAILED_PRECONDITION))
        if self._machine.status.leaving:
            await abort(context, RequestError("the engine is shutting down", Code.UNAVAILABLE))
        outcome = await asyncio.shield(self._begin(change, dispatcher, self._control_plane))
        if isinstance(outcome, RequestError):
            await abort(context, outcome)
        return outcome

    def _begin(
        self, change: Change, dispatcher: Dispatcher, control_plane: ControlPlane
    ) -> "asyncio.Task[Info | RequestError]":
        """A change is a task of its own, so that a caller who leaves cannot cut it short."""

        async def carry_out() -> Info | RequestError:
            try:
                await change(control_plane)
            except RequestError as error:
                return error
            except EngineFailure as failure:
                self._fail(failure)
                return RequestError(str(failure), Code.UNAVAILABLE)
            except asyncio.CancelledError:
                return RequestError(self._why_closed, Code.UNAVAILABLE)
            info = dispatcher.info()
            for stream in self._streams:
                stream.announce(info)
            return info

        task = asyncio.create_task(carry_out())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return task

    async def _ready_dispatcher(self, context: Context) -> Dispatcher:
        if self._dispatcher is None:
            refusal = self._machine.status.refusal
            assert refusal
            await abort(context, refusal)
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
