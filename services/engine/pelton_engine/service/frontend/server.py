"""The life of the service: loading, serving, then draining or failing."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import uvloop

from pelton.v1 import engine_pb2, engine_pb2_grpc
from pelton_common.channel import Unpacker, pack
from pelton_common.children import BEAT_SECONDS, ChildProcess
from pelton_common.errors import EngineFailure, StartupError
from pelton_common.serving import GrpcServer
from pelton_common.tracing import Tracer
from pelton_engine.assembly import Description
from pelton_engine.options import ServiceOptions
from pelton_engine.service.control.journal import Journal
from pelton_engine.service.control.plane import ControlPlane
from pelton_engine.service.control.weights_root import WeightsRoot
from pelton_engine.service.frontend.calls import EngineService
from pelton_engine.service.frontend.dispatcher import Dispatcher
from pelton_engine.service.pipe import Answer, Command, StepReport

MAX_MESSAGE_BYTES = 64 << 20
_FLUSH_SECONDS = 1.0  # for the last messages to reach their readers

OnReady = Callable[[engine_pb2.GetEngineInfoResponse], None]
log = logging.getLogger(__name__)


def run(child: ChildProcess, options: ServiceOptions, on_ready: OnReady | None) -> None:
    uvloop.run(_Frontend(child, options, on_ready).run())


class _Frontend(asyncio.Protocol):
    """As a protocol, it is the frontend's end of the pipe."""

    def __init__(
        self, child: ChildProcess, options: ServiceOptions, on_ready: OnReady | None
    ) -> None:
        self._child = child
        self._options = options
        self._on_ready = on_ready
        self._unpacker = Unpacker()
        self._tracer = Tracer("pelton-engine")
        self._service = EngineService(options)
        self._dispatcher: Dispatcher | None = None
        self._control_plane: ControlPlane | None = None
        self._root = None if options.weights_root is None else WeightsRoot(options.weights_root)
        self._journal = Journal(options.weights_journal)
        self._draining = False
        self._changed = asyncio.Event()
        self._stopped = False
        self._failure: Exception | None = None

    async def run(self) -> None:
        options, loop = self._options, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        server = GrpcServer(
            options.host,
            options.port,
            ["pelton.v1.EngineService"],
            options.access,
            max_request_bytes=MAX_MESSAGE_BYTES,
        )
        engine_pb2_grpc.add_EngineServiceServicer_to_server(self._service, server.server)
        await server.start()
        try:
            await loop.create_unix_connection(lambda: self, sock=self._child.channel.socket.dup())
            while not (self._dispatcher or self._stopped):
                await self._next_beat()
            if self._dispatcher and self._root:
                self._control_plane = ControlPlane(
                    self._dispatcher, self._send, self._root, self._journal
                )
                await self._restore(self._control_plane)
            if self._dispatcher and not (self._stopped or self._draining):
                await self._serve(server, self._dispatcher)
        finally:
            self._stop()
            await server.set_serving(False)
            self._service.close(str(self._failure or "the engine is shutting down"))
            await server.stop(_FLUSH_SECONDS)
        if self._failure:
            raise self._failure

    async def _restore(self, control_plane: ControlPlane) -> None:
        task = asyncio.create_task(control_plane.restore())
        task.add_done_callback(lambda _: self._changed.set())
        while not (task.done() or self._stopped or self._draining):
            await self._next_beat()
        if not task.cancel():
            task.result()

    async def _serve(self, server: GrpcServer, dispatcher: Dispatcher) -> None:
        gc.collect()
        gc.freeze()
        self._service.open(dispatcher, self._control_plane)
        await server.set_serving(True)
        if self._on_ready:
            self._on_ready(dispatcher.info())
        while not (self._stopped or self._draining):
            await self._next_beat()
        await server.set_serving(False)
        while not self._stopped and dispatcher.unfinished:
            await self._next_beat()

    async def _next_beat(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), BEAT_SECONDS)
        self._changed.clear()
        if self._control_plane and self._control_plane.is_loading:
            return
        limit = self._options.stall_timeout
        if self._dispatcher and self._child.count_beat() > limit:
            self._stop(EngineFailure(f"the engine's loop has made no progress for {limit:g} s"))

    def _drain(self) -> None:
        if not self._dispatcher:
            self._stop()
            return
        self._draining = self._dispatcher.draining = True
        self._service.unpause()
        asyncio.get_running_loop().call_later(self._options.drain_timeout, self._stop)
        self._changed.set()

    def _stop(self, failure: Exception | None = None) -> None:
        if not self._stopped:
            self._stopped, self._failure = True, failure
            self._changed.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipe = cast(asyncio.WriteTransport, transport)

    def data_received(self, data: bytes) -> None:
        self._child.note_life()
        for message in self._unpacker.feed(data):
            if isinstance(message, StepReport) and self._dispatcher:
                self._dispatcher.deliver(message)
            elif isinstance(message, Answer) and self._control_plane:
                self._control_plane.hear(message)
            elif isinstance(message, Description):
                for note in message.notes:
                    log.warning("%s", note)
                self._dispatcher = Dispatcher(message, self._send, self._options, self._tracer)
                self._changed.set()
            elif isinstance(message, StartupError | EngineFailure):
                self._stop(message)
            elif isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).log(message.levelno, "%s", message.getMessage())

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._stopped:
            cause = self._child.end()
            bug = None if isinstance(exc, OSError) else exc  # raised by data_received
            self._stop(bug or EngineFailure(cause))

    def _send(self, commands: Sequence[Command]) -> None:
        if not self._pipe.is_closing():
            self._pipe.write(pack(commands))
