"""Requests with an image, through HTTP, on a shape that has a vision tower."""

import asyncio
import gc
import itertools
import time
from contextlib import AsyncExitStack

import pelton
from benchmarks.settings import Settings
from pelton_cli.bench.clients import Clients
from pelton_cli.bench.workloads import IMAGE_WORKLOADS, Job, Workload, shrink

_SETTLING_TOKENS = 8


def images(settings: Settings, server_pid: int) -> None:
    if "vision_config" not in settings.shape.config:
        print("images: skipped, since this shape has no vision tower")
        return
    one, many = (workload.scaled(settings.scale) for workload in IMAGE_WORKLOADS.values())
    vocab_size, runs = settings.shape.vocab_size, settings.runs
    gc.disable()  # a collection here would count as the server's pause
    with settings.start_clients() as clients:

        def milliseconds(workload: Workload) -> float:
            timings = clients.send(workload.jobs(vocab_size), http=True)
            return 1000 * (max(t.first_token for t in timings) - min(t.sent for t in timings))

        for workload, count in ((one, 5 * runs), (many, runs)):
            times = [{workload.name: milliseconds(workload)} for _ in range(count + 1)]
            settings.report.add_medians("pelton", times[1:])
        gaps = [asyncio.run(_gap(settings, clients, many.jobs(vocab_size))) for _ in range(runs)]
        settings.report.add_medians("pelton", [{"image_gap": 1000 * gap} for gap in gaps])


async def _gap(settings: Settings, clients: Clients, jobs: list[Job]) -> float:
    """The longest that one of 32 text streams waits for a token while the jobs run."""
    streams = Workload("text", [(shrink(512, settings.scale), 1)] * shrink(32, settings.scale))
    arrivals: list[list[float]] = [[] for _ in streams.lengths]

    async def listen(client: pelton.AsyncClient, job: Job, times: list[float]) -> None:
        async for piece in client.generate(job.prompt_ids, temperature=0, ignore_eos=True):
            times += [time.monotonic()] * len(piece.token_ids)
        raise RuntimeError("a text stream ended before the images did")

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        listeners = []
        for job, times in zip(streams.jobs(settings.shape.vocab_size), arrivals, strict=True):
            client = await stack.enter_async_context(
                pelton.AsyncClient(f"127.0.0.1:{settings.port}")
            )
            listeners.append(tasks.create_task(listen(client, job, times)))
        while min(map(len, arrivals)) < _SETTLING_TOKENS:
            await asyncio.sleep(0.01)
        timings = await asyncio.to_thread(clients.send, jobs, http=True)
        began, ended = min(t.sent for t in timings), max(t.ended for t in timings)
        while min(times[-1] for times in arrivals) < ended:
            await asyncio.sleep(0.01)
        for listener in listeners:
            listener.cancel()
    pairs = (pair for times in arrivals for pair in itertools.pairwise(times))
    return max(later - earlier for earlier, later in pairs if later > began and earlier < ended)
