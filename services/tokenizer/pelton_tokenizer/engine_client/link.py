"""Keep a stream open to the engine, and carry jobs over to the next when it is lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import grpc
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from pelton.v1 import engine_pb2_grpc
from pelton.v1.engine_pb2 import GetEngineInfoRequest, GetEngineInfoResponse, LoadAdapterRequest
from pelton_common.errors import Code, RequestError
from pelton_common.serving import read_pem
from pelton_tokenizer.engine_client.job import Job
from pelton_tokenizer.engine_client.stream import EngineStream, reported_error
from pelton_tokenizer.options import TokenizerOptions
from pelton_tokenizer.telemetry import metrics
from pelton_tokenizer.telemetry.refusals import without_quotes

log = logging.getLogger(__name__)

_DIAL_SECONDS = 5.0  # then a new connection is made, which may reach another replica
_REDIAL_SECONDS = 0.1
_LOSS_POLL_SECONDS = 0.5
_ARRIVAL_WAIT_SECONDS = 1.0  # covers the moment between the engine being up and us knowing
_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A frozen or unreachable engine closes no socket, so only a ping finds it out.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
]

OnChange = Callable[[], Awaitable[None]]


class EngineLink:
    def __init__(self, options: TokenizerOptions, vocab_size: int | None) -> None:
        self.info: GetEngineInfoResponse | None = None  # of the last engine reached
        self._options = options
        self._vocab_size = vocab_size
        self._credentials = _credentials(options)
        key = options.access.control_key or options.access.api_key
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._stub: engine_pb2_grpc.EngineServiceAsyncStub | None = None
        self._current: EngineStream | None = None
        self._streams: dict[EngineStream, asyncio.Task[None]] = {}  # retired ones too
        self._connected = asyncio.Event()
        self._parked: dict[Job, asyncio.TimerHandle] = {}
        self._complaint = ""
        self._loss = ""  # why an engine that has loaded does not serve

    @property
    def ready(self) -> bool:
        return self._current is not None and not self._current.retired.is_set()

    async def wait_ready(self) -> GetEngineInfoResponse:
        if not self.ready:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ARRIVAL_WAIT_SECONDS):
                    await self._connected.wait()
        if not self.ready or self.info is None:
            message = self._loss or "the engine is loading or down: try again"
            raise RequestError(message, Code.UNAVAILABLE)
        return self.info

    async def fetch_info(self) -> GetEngineInfoResponse | None:
        """The engine's figures as they are now, or None without an engine."""
        with suppress(grpc.RpcError, grpc.aio.UsageError):
            async with self._reach() as stub:
                return await self._ask_info(stub)
        return None

    async def adapters(self, wanted: str | None = None) -> list[str]:
        """Their names. If one is `wanted` and known to be there, the engine need not be asked."""
        info = self.info
        if info and info.max_adapters and all(each.name != wanted for each in info.adapters):
            info = await self.fetch_info() or info  # another worker may just have loaded it
        if info and wanted and wanted in info.lost_adapters:
            raise RequestError(info.lost_adapters[wanted], Code.UNAVAILABLE)
        return [adapter.name for adapter in info.adapters] if info else []

    async def relay(self, request: Message) -> Any:
        """Make the engine's call that this request is named for, and return its response."""
        if isinstance(request, LoadAdapterRequest) and request.name in self._options.model_names:
            raise RequestError("the adapter's name is that of the model: choose another")
        if not self._loss:  # an engine that has lost its weights takes the update that mends it
            await self.wait_ready()
        try:
            async with self._reach() as stub:
                call = getattr(stub, request.DESCRIPTOR.name.removesuffix("Request"))
                return await call(request, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                refusal = reported_error(error.code().value[0], error.details() or "")
                refusal.cause = without_quotes(refusal.message)  # the rest is about files
                raise refusal from None
        except asyncio.CancelledError:  # which a channel that is closed also raises
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise RequestError(
            "the engine was lost or is shutting down, so this call may not have taken effect",
            Code.UNAVAILABLE,
        )

    def start(self, job: Job) -> None:
        if self._current is None or not self.ready:
            delay = self._options.resume_timeout
            self._parked[job] = asyncio.get_running_loop().call_later(delay, self._give_up, job)
        else:
            self._current.start(job)

    def cancel(self, job: Job) -> None:
        if timer := self._parked.pop(job, None):
            timer.cancel()
        for stream in self._streams:
            stream.cancel(job)

    async def run(self, on_change: OnChange) -> None:
        """Stay connected until cancelled. `on_change` is called when `ready` has changed."""
        try:
            while True:
                if stream := await self._connect(on_change):
                    parked, self._parked = self._parked, {}
                    for job, timer in parked.items():
                        timer.cancel()
                        self.start(job)
                    self._connected.set()
                    await on_change()
                    await stream.retired.wait()
                    self._connected.clear()
                    await on_change()
                    log.warning("the engine at %s stopped serving", self._options.engine)
                await asyncio.sleep(_REDIAL_SECONDS)
        finally:
            tasks = list(self._streams.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _open_channel(self) -> tuple[grpc.aio.Channel, "engine_pb2_grpc.EngineServiceAsyncStub"]:
        address = self._options.engine
        if self._credentials is None:
            channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        else:
            channel = grpc.aio.secure_channel(address, self._credentials, _CHANNEL_OPTIONS)
        stub = engine_pb2_grpc.EngineServiceStub(channel)
        return channel, cast("engine_pb2_grpc.EngineServiceAsyncStub", stub)

    @asynccontextmanager
    async def _reach(self) -> AsyncIterator["engine_pb2_grpc.EngineServiceAsyncStub"]:
        """The engine, even while it is not healthy."""
        if self.ready and self._stub:
            yield self._stub
        else:
            channel, stub = self._open_channel()
            async with channel:
                yield stub

    async def _connect(self, on_change: OnChange) -> EngineStream | None:
        address = self._options.engine
        channel, stub = self._open_channel()
        watch = cast(Any, HealthStub(channel)).Watch(HealthCheckRequest(), wait_for_ready=True)
        health = aiter(watch)
        asking = asyncio.create_task(self._watch_for_loss(stub, on_change))
        try:
            info = await self._wait_for_engine(channel, stub, health)
        finally:
            asking.cancel()
        if info is None:
            await channel.close()
            return None
        if self.info is not None or self._complaint:
            log.info("connected to the engine at %s", address)
        if self.info is not None and not self._loss:
            _warn_of_other_weights(self.info, info)
        self._loss = ""
        call = stub.GenerateTokens(metadata=self._metadata)
        stream = EngineStream(call, self._resume, self._note_change)
        self.info, self._stub, self._current, self._complaint = info, stub, stream, ""
        self._streams[stream] = asyncio.create_task(self._carry(stream, channel, health))
        return stream

    async def _watch_for_loss(
        self, stub: "engine_pb2_grpc.EngineServiceAsyncStub", on_change: OnChange
    ) -> None:
        """Health does not say why an engine is not serving."""
        while True:
            await asyncio.sleep(_LOSS_POLL_SECONDS)
            try:
                info = await self._ask_info(stub)
            except grpc.RpcError:
                self._loss = ""
                continue
            if info.state == "lost" and self._loss != info.not_restored[0]:
                self.info, self._loss = info, info.not_restored[0]
                await on_change()

    async def _wait_for_engine(
        self,
        channel: grpc.aio.Channel,
        stub: "engine_pb2_grpc.EngineServiceAsyncStub",
        health: AsyncIterator[HealthCheckResponse],
    ) -> GetEngineInfoResponse | None:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                await _until_health(health, serving=True)
            info = await self._ask_info(stub)
        except TimeoutError:
            if channel.get_state() is not grpc.ChannelConnectivity.READY:
                self._complain("no connection; check its address and TLS settings")
            return None
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                self._complain(f"{error.code().name}: {error.details()}")
            return None
        if self._vocab_size not in (None, info.vocab_size):
            self._complain(f"it serves another model, {info.model}; give both the same --model")
            return None
        return info

    async def _ask_info(
        self, stub: "engine_pb2_grpc.EngineServiceAsyncStub"
    ) -> GetEngineInfoResponse:
        return await stub.GetEngineInfo(GetEngineInfoRequest(), metadata=self._metadata, timeout=3)

    async def _carry(
        self,
        stream: EngineStream,
        channel: grpc.aio.Channel,
        health: AsyncIterator[HealthCheckResponse],
    ) -> None:
        async def retire_when_unhealthy() -> None:
            with suppress(grpc.RpcError):
                await _until_health(health, serving=False)
            stream.retire()

        watcher = asyncio.create_task(retire_when_unhealthy())
        try:
            await stream.run()
        finally:
            watcher.cancel()
            del self._streams[stream]
            await channel.close()

    def _note_change(self, info: GetEngineInfoResponse) -> None:
        self.info = info

    def _resume(self, job: Job) -> None:
        # Only once, so that a request which kills engines cannot go on killing them.
        if job.resumed or not self._options.resume_timeout:
            self._give_up(job)
        else:
            job.resumed = True
            job.times.resume()
            metrics.RESUMED.inc()
            self.start(job)

    def _give_up(self, job: Job) -> None:
        self._parked.pop(job, None)
        job.fail(RequestError("the engine was lost during this request", Code.UNAVAILABLE))

    def _complain(self, problem: str) -> None:
        if problem != self._complaint:
            log.warning("waiting for the engine at %s: %s", self._options.engine, problem)
        self._complaint = problem


def _warn_of_other_weights(old: GetEngineInfoResponse, new: GetEngineInfoResponse) -> None:
    if (old.weights_version, old.fingerprint) != (new.weights_version, new.fingerprint):
        log.warning(
            "the engine is back with other weights or settings: version %d (%s), not %d (%s)",
            *(new.weights_version, new.fingerprint, old.weights_version, old.fingerprint),
        )


async def _until_health(health: AsyncIterator[HealthCheckResponse], *, serving: bool) -> None:
    async for reply in health:
        if (reply.status == HealthCheckResponse.SERVING) == serving:
            return


def _credentials(options: TokenizerOptions) -> grpc.ChannelCredentials | None:
    if options.engine_ca is None:
        return None
    files = (options.engine_ca, options.access.tls_key, options.access.tls_cert)
    return grpc.ssl_channel_credentials(*(read_pem(path) if path else None for path in files))
