"""What is measured on a running server."""

import asyncio
import gc
import itertools
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import grpc

import pelton_cli.main
from benchmarks.server import process_tree
from benchmarks.settings import Settings
from pelton.v1 import common_pb2, engine_pb2, engine_pb2_grpc
from pelton_cli.bench.workloads import WORKLOADS, Job, Timing, Workload, shrink


def workloads(settings: Settings, server_pid: int) -> None:
    with settings.start_clients() as clients:
        for workload in settings.workloads:
            settings.measure("pelton", workload, partial(clients.send, http=workload.http))


def batch_file(settings: Settings, server_pid: int) -> None:
    """From reading the file to the last result. The server's start is not counted."""

    def run(jobs: list[Job]) -> list[Timing]:
        with tempfile.TemporaryDirectory() as folder:
            requests, results = Path(folder, "in"), Path(folder, "out")
            with requests.open("w") as file:
                for number, job in enumerate(jobs):
                    body = {"prompt": job.prompt_ids, **job.params}
                    row = {"custom_id": number, "url": "/v1/completions", "body": body}
                    print(json.dumps(row), file=file)
            url = f"http://127.0.0.1:{settings.http_port}"
            began = time.monotonic()
            pelton_cli.main.main(["batch", str(requests), str(results), "--url", url])
            ended = time.monotonic()
            lines = results.read_text().splitlines()
        usages = (json.loads(line)["response"]["body"]["usage"] for line in lines)
        return [Timing(began, ended, ended, usage["completion_tokens"]) for usage in usages]

    workload = replace(WORKLOADS["mixed256"].scaled(settings.scale), name="mixed256_batch")
    settings.measure("pelton", workload, run)


def host_memory(settings: Settings, server_pid: int) -> None:
    """The server's memory and descriptors after each tenth of 100,000 short requests."""
    tenth = Workload("short", [(32, 4)] * shrink(10_000, settings.scale))
    megabytes, descriptors = [], []
    with settings.start_clients() as clients:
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
