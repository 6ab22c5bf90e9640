"""What is measured on a running server."""

import asyncio
import gc
import itertools
import subprocess
import time
from collections import defaultdict
from functools import partial
from typing import cast

import grpc

from benchmarks.clients import Clients
from benchmarks.server import process_tree
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, shrink
from pelton.v1 import common_pb2, engine_pb2, engine_pb2_grpc


def workloads(settings: Settings, server_pid: int) -> None:
    with Clients(settings) as clients:
        for workload in settings.workloads:
            settings.measure("pelton", workload, partial(clients.send, http=workload.http))


def host_memory(settings: Settings, server_pid: int) -> None:
    """The server's memory and descriptors after each tenth of 100,000 short requests."""
    tenth = Workload("short", [(32, 4)] * shrink(10_000, settings.scale))
    megabytes, descriptors = [], []
    with Clients(settings) as clients:
        for _ in range(10):
            tenth.figures(clients.send(tenth.jobs(settings.shape.vocab_size), concurrency=256))
            processes = process_tree(server_pid)
            megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)
            descriptors.append(sum(process.num_fds() for process in processes))
    settings.report.add("pelton", "host_memory", megabytes[-1], megabytes)
    settings.report.add("pelton", "host_memory_growth", megabytes[-1] - megabytes[0])
    settings.report.add(
        "pelton", "descriptor_growth", descriptors[-1] - descriptors[0], descriptors
    )


def gpu_memory(settings: Settings, server_pid: int) -> None:
    """All that is in use on the card, CUDA's own context included, less the KV pool."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = sum(map(int, subprocess.check_output(query).split())) * 2**20
    with grpc.insecure_channel(f"127.0.0.1:{settings.engine_port}") as channel:
        stub = engine_pb2_grpc.EngineServiceStub(channel)
        info = stub.GetEngineInfo(engine_pb2.GetEngineInfoRequest())
    pool = info.total_pages * info.page_tokens * settings.shape.kv_bytes
    if settings.engine_options().kv_dtype == "fp8":
        pool //= 2
    settings.report.add("pelton", "gpu_outside_pool", (used - pool) / 1e9)


def worst_gap(settings: Settings, server_pid: int) -> None:
    """The longest that one of 32 decoding streams waits when an 8,192-token prompt arrives."""
    gc.disable()  # a collection here would count as the engine's pause
    runs = [{"worst_gap": 1000 * asyncio.run(_gap(settings))} for _ in range(settings.runs + 1)]
    settings.report.add_medians("pelton", runs[1:])


async def _gap(settings: Settings) -> float:
    streams = shrink(32, settings.scale)
    decoders = _starts(settings, [(shrink(512, settings.scale), 2048)] * streams)
    intruder = _starts(settings, [(shrink(8192, settings.scale), 1)])
    arrivals = defaultdict(list)

    async with grpc.aio.insecure_channel(f"127.0.0.1:{settings.engine_port}") as channel:
        stub = cast(
            "engine_pb2_grpc.EngineServiceAsyncStub", engine_pb2_grpc.EngineServiceStub(channel)
        )

        async def intrude() -> tuple[float, float]:
            sent = time.monotonic()
            async for response in stub.GenerateTokens(iter([intruder])):
                if (end := response.outputs[0].end).reason == common_pb2.FINISH_REASON_ERROR:
                    raise RuntimeError(end.error.message)
            return sent, time.monotonic()

        intrusion = None
        async for response in stub.GenerateTokens(iter([decoders])):
            now = time.monotonic()
            for output in response.outputs:
                if output.HasField("end"):
                    raise RuntimeError(f"a stream ended before the long prompt did: {output.end}")
                arrivals[output.request_id].append(now)
            if intrusion is None:
                if len(arrivals) == streams and min(map(len, arrivals.values())) >= 8:
                    intrusion = asyncio.create_task(intrude())
            elif intrusion.done():
                sent, answered = intrusion.result()
                if all(times[-1] > answered for times in arrivals.values()):
                    break
    pairs = (pair for times in arrivals.values() for pair in itertools.pairwise(times))
    return max(later - earlier for earlier, later in pairs if later > sent)


def _starts(settings: Settings, lengths: list[tuple[int, int]]) -> engine_pb2.GenerateTokensRequest:
    request = engine_pb2.GenerateTokensRequest()
    for index, job in enumerate(Workload("gap", lengths).jobs(settings.shape.vocab_size)):
        params = common_pb2.SamplingParams(**job.params)
        start = engine_pb2.Start(prompt_ids=job.prompt_ids, params=params)
        request.commands.add(request_id=index, start=start)
    return request
