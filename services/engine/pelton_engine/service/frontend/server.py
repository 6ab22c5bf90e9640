"""The life of the service: loading, serving, then draining or failing."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import uvloop

from pelton.v1 import engine_pb2, engine_pb2_grpc
from pelton_common import heap
from pelton_common.channel import Unpacker, pack
from pelton_common.children import BEAT_SECONDS, LEAVING_SIGNAL, ChildProcess
from pelton_common.errors import EngineFailure, StartupError
from pelton_common.serving import GrpcServer
from pelton_common.tracing import Tracer
from pelton_engine.assembly import Description
from pelton_engine.options import ServiceOptions
from pelton_engine.service.control.journal import Journal
from pelton_engine.service.control.loop_calls import LoopCalls
from pelton_engine.service.control.plane import ControlPlane
from pelton_engine.service.control.state import State, StateMachine
from pelton_engine.service.control.weights_root import WeightsRoot
from pelton_engine.service.frontend.calls import EngineService
from pelton_engine.service.frontend.dispatcher import Dispatcher
from pelton_engine.service.pipe import Answer, Command, Progress, StepReport

MAX_MESSAGE_BYTES = 64 << 20
_FLUSH_SECONDS = 1.0  # for the last messages to reach their readers
_LOADING_STALL_SECONDS = 30.0  # at least, since an import can keep the loop's beats from running

OnReady = Callable[[engine_pb2.GetEngineInfoResponse], None]
log = logging.getLogger(__name__)


def run(
    child: ChildProcess,
    options: ServiceOptions,
    journal: Journal,
    first_adapters: frozenset[str],
    on_ready: OnReady | None,
) -> None:
    uvloop.run(_Frontend(child, options, journal).run(first_adapters, on_ready))


class _Frontend(asyncio.Protocol):
    """As a protocol, it is the frontend's end of the pipe."""

    def __init__(self, child: ChildProcess, options: ServiceOptions, journal: Journal) -> None:
        self._child = child
        self._options = options
        self._journal = journal
        self._unpacker = Unpacker()
        self._tracer = Tracer("pelton-engine")
        self._machine = StateMachine()
        self._service = EngineService(options, self._machine, self._stop)
        self._loop_calls = LoopCalls(self._send)
        self._dispatcher: Dispatcher | None = None
        self._root = None if options.weights_root is None else WeightsRoot(options.weights_root)
        self._changed = asyncio.Event()
        self._machine.listeners.append(self._changed.set)
        self._stopped = False
        self._failure: Exception | None = None

    async def run(self, first_adapters: frozenset[str], on_ready: OnReady | None) -> None:
        options, loop = self._options, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        loop.add_signal_handler(LEAVING_SIGNAL, partial(self._machine.change, leaving=True))
        self._server = server = GrpcServer(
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
            await self._watch_until(lambda: self._dispatcher is not None)
            if self._dispatcher:
                await self._serve(self._dispatcher, first_adapters, on_ready)
        finally:
            self._stop()
            await server.set_serving(False)
            self._service.close(str(self._failure or "the engine is shutting down"))
            await server.stop(_FLUSH_SECONDS)
        if self._failure:
            raise self._failure

    async def _serve(
        self, dispatcher: Dispatcher, first_adapters: frozenset[str], on_ready: OnReady | None
    ) -> None:
        machine, control_plane = self._machine, None
        if self._root:
            control_plane = ControlPlane(
                machine, dispatcher, self._loop_calls, self._root, self._journal, first_adapters
            )
            restoring = asyncio.create_task(control_plane.restore())
            restoring.add_done_callback(lambda _: self._changed.set())
            await self._watch_until(restoring.done)
            if not restoring.cancel():
                restoring.result()
        if self._stopped:
            return
        gc.collect()
        gc.freeze()
        self._service.open(dispatcher, control_plane)
        machine.change(loaded=True)
        await self._server.set_serving(machine.status.healthy)
        if on_ready:
            on_ready(dispatcher.info())
        await self._watch_until(
            lambda: machine.status.draining and not (dispatcher.unfinished or dispatcher.is_saving)
        )

    async def _watch_until(self, is_done: Callable[[], bool]) -> None:
        """Keeps health true to the state, and ends an engine that has stalled."""
        while not (self._stopped or is_done()):
            try:
                await asyncio.wait_for(self._changed.wait(), BEAT_SECONDS)
            except TimeoutError:
                self._count_beat()
            self._changed.clear()
            await self._server.set_serving(self._machine.status.healthy)
            if self._root:
                self._journal.mend()

    def _count_beat(self) -> None:
        limit = self._options.stall_timeout
        if self._machine.status.state is State.LOADING:
            limit = max(limit, _LOADING_STALL_SECONDS)
        if max(self._child.count_beat(), self._loop_calls.count_beat()) > limit:
            self._stop(EngineFailure(f"the engine's loop has made no progress for {limit:g} s"))

    def _drain(self) -> None:
        if self._machine.status.state is State.LOADING:
            self._stop()
        else:
            self._machine.change(leaving=True, draining=True)
            asyncio.get_running_loop().call_later(self._options.drain_timeout, self._stop)

    def _stop(self, failure: Exception | None = None) -> None:
        if not self._stopped:
            self._stopped, self._failure = True, failure
            self._machine.change(draining=True)
            self._changed.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipe = cast(asyncio.WriteTransport, transport)

    def data_received(self, data: bytes) -> None:
        self._child.note_life()
        for message in self._unpacker.feed(data):
            if isinstance(message, StepReport) and self._dispatcher:
                self._dispatcher.deliver(message)
            elif isinstance(message, Answer | Progress):
                self._loop_calls.hear(message)
            elif isinstance(message, Description):
                for note in message.notes:
                    log.warning("%s", note)
                if message.checker.image_rules:  # fresh pages would double the cost of pixels
                    heap.keep_little(8 << 20)
                self._dispatcher = Dispatcher(
                    message, self._send, self._options, self._tracer, self._machine
                )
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
