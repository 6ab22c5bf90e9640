"""Sends requests from several processes over many connections, so the client is never the limit."""

import asyncio
import gc
import json
import multiprocessing
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from multiprocessing.synchronize import Barrier
from typing import Self, cast

import aiohttp
import grpc
import uvloop

from benchmarks.settings import Settings
from benchmarks.workloads import Job, Timing
from pelton.v1 import common_pb2, text_pb2, text_pb2_grpc

# The server spreads connections over its workers, not calls.
CONNECTIONS_PER_PROCESS = 16

Call = Callable[[], AsyncIterator[int]]  # makes one request and yields each message's token count

_all_ready: Barrier  # in a client process


class Clients:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._count = settings.clients
        context = multiprocessing.get_context("spawn")
        self._pool = context.Pool(self._count, _start_process, [context.Barrier(self._count)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.terminate()

    def send(
        self, jobs: Sequence[Job], *, http: bool = False, concurrency: int | None = None
    ) -> list[Timing]:
        """Sends all the jobs at once, or keeps about `concurrency` of them open."""
        lanes = -(-(concurrency or len(jobs)) // self._count)
        shares = [(self._settings, jobs[i :: self._count], http, lanes) for i in range(self._count)]
        return [timing for share in self._pool.starmap(_send, shares, 1) for timing in share]


def _start_process(all_ready: Barrier) -> None:
    global _all_ready
    _all_ready = all_ready
    gc.freeze()


def _send(settings: Settings, jobs: Sequence[Job], http: bool, lanes: int) -> list[Timing]:
    try:
        return uvloop.run(_send_together(settings, jobs, http, lanes))
    except (grpc.RpcError, aiohttp.ClientError) as error:
        raise RuntimeError(repr(error)) from None  # these cannot be pickled


async def _send_together(
    settings: Settings, jobs: Sequence[Job], http: bool, lanes: int
) -> list[Timing]:
    async with AsyncExitStack() as stack:
        try:
            calls = iter(await (_http_calls if http else _grpc_calls)(settings, jobs, stack))
        finally:
            _all_ready.wait(settings.timeout)

        async def lane() -> list[Timing]:
            return [await _timed(call) for call in calls]

        finished = await asyncio.gather(*(lane() for _ in range(lanes)))
    return [timing for timings in finished for timing in timings]


async def _timed(call: Call) -> Timing:
    sent = first_token = time.monotonic()
    tokens = 0
    async for count in call():
        if not tokens:
            first_token = time.monotonic()
        tokens += count
    return Timing(sent, first_token, time.monotonic(), tokens)


async def _grpc_calls(settings: Settings, jobs: Sequence[Job], stack: AsyncExitStack) -> list[Call]:
    stubs = []
    for _ in jobs[:CONNECTIONS_PER_PROCESS]:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{settings.port}", options)
        await stack.enter_async_context(channel)
        await asyncio.wait_for(channel.channel_ready(), 5)
        stubs.append(
            cast("text_pb2_grpc.TextServiceAsyncStub", text_pb2_grpc.TextServiceStub(channel))
        )

    async def call(index: int, request: text_pb2.GenerateRequest) -> AsyncIterator[int]:
        async for response in stubs[index % len(stubs)].Generate(request):
            yield len(response.token_ids)

    requests = [
        text_pb2.GenerateRequest(
            token_ids=text_pb2.TokenIds(ids=job.prompt_ids),
            params=common_pb2.SamplingParams(**job.params),
        )
        for job in jobs
    ]
    return [partial(call, index, request) for index, request in enumerate(requests)]


async def _http_calls(settings: Settings, jobs: Sequence[Job], stack: AsyncExitStack) -> list[Call]:
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{settings.http_port}",
        connector=aiohttp.TCPConnector(limit=0),
        headers={"content-type": "application/json"},
        raise_for_status=True,
    )
    await stack.enter_async_context(session)

    async def call(path: str, body: str) -> AsyncIterator[int]:
        async with session.post(path, data=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and (usage := json.loads(line[6:]).get("usage")):
                    yield usage["completion_tokens"]  # only the last event says how many

    common = {
        "model": str(settings.checkpoint),
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    def prepare(job: Job) -> Call:
        body = common | job.params
        if "tools" not in body:
            return partial(call, "/v1/completions", json.dumps(body | {"prompt": job.prompt_ids}))
        text = "".join(str(id % 1000).zfill(3) for id in job.prompt_ids)  # Llama 3's tokens
        body["messages"] = [{"role": "user", "content": text}]
        return partial(call, "/v1/chat/completions", json.dumps(body))

    return list(map(prepare, jobs))
