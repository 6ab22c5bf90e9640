"""Sends requests from several processes over many connections, so the client is never the limit."""

import asyncio
import gc
import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from itertools import pairwise
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Barrier
from typing import Self

import uvloop

from pelton_cli.bench.calls import Call, Tally, grpc_calls, http_calls
from pelton_cli.bench.target import Target
from pelton_cli.bench.workloads import Job, Timing

_PROGRESS_SECONDS = 0.25

# In a client process:
_all_ready: Barrier
_received: "Synchronized[int]"  # tokens of the present `send`, over all the processes


class Clients:
    def __init__(self, target: Target, processes: int) -> None:
        self._target = target
        self._count = processes
        context = multiprocessing.get_context("spawn")
        self._received = context.Value("q")
        shared = [context.Barrier(processes), self._received]
        self._pool = context.Pool(processes, _start_process, shared)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.terminate()

    def send(
        self,
        jobs: Sequence[Job],
        *,
        http: bool = False,
        concurrency: int | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> list[Timing]:
        """Starts all the sessions at once, or keeps about `concurrency` of them open.

        `on_progress` is told now and then how many tokens have come in all.
        """
        lanes = -(-(concurrency or len(jobs)) // self._count)
        sessions = _sessions(jobs)
        shares = [
            (self._target, sessions[i :: self._count], http, lanes, on_progress is not None)
            for i in range(self._count)
        ]
        self._received.value = 0
        sending = self._pool.starmap_async(_send, shares, 1)
        while on_progress and not sending.ready():
            sending.wait(_PROGRESS_SECONDS)
            on_progress(self._received.value)
        return [timing for share in sending.get() for timing in share]


def _sessions(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    firsts = [index for index, job in enumerate(jobs) if job.pause is None]
    return [jobs[first:end] for first, end in pairwise([*firsts, len(jobs)])]


def _start_process(all_ready: Barrier, received: "Synchronized[int]") -> None:
    global _all_ready, _received
    _all_ready, _received = all_ready, received
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends the pool
    gc.freeze()


def _send(
    target: Target, sessions: list[Sequence[Job]], http: bool, lanes: int, shows_progress: bool
) -> list[Timing]:
    return uvloop.run(_send_together(target, sessions, http, lanes, shows_progress))


async def _send_together(
    target: Target, sessions: list[Sequence[Job]], http: bool, lanes: int, shows_progress: bool
) -> list[Timing]:
    make_calls = http_calls if http or not target.grpc_address else grpc_calls
    jobs = [job for session in sessions for job in session]
    tallies = [Tally(len(job.prompt_ids)) for job in jobs]
    async with AsyncExitStack() as stack:
        try:
            calls = zip(await make_calls(target, jobs, stack), tallies, strict=True)
        finally:
            _all_ready.wait()
        if shows_progress:
            stack.callback(asyncio.create_task(_count_received(tallies)).cancel)

        untaken = ([(job, *next(calls)) for job in session] for session in sessions)

        async def lane() -> list[Timing]:
            return [await _timed(*turn) for session in untaken for turn in session]

        finished = await asyncio.gather(*(lane() for _ in range(lanes)))
    return [timing for timings in finished for timing in timings]


async def _timed(job: Job, call: Call, tally: Tally) -> Timing:
    if job.pause:
        await asyncio.sleep(job.pause)
    sent = time.monotonic()
    await call(tally)
    ended = time.monotonic()
    return Timing(sent, tally.first_token or ended, ended, tally.tokens, tally.prompt_tokens)


async def _count_received(tallies: Sequence[Tally]) -> None:
    counted = 0
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        tokens = sum(tally.tokens for tally in tallies)
        with _received.get_lock():
            _received.value += tokens - counted
        counted = tokens
