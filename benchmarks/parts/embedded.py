"""The workloads on the embedded Engine. What the server gets less is the cost of serving."""

import time
from collections.abc import Sequence
from functools import partial

from benchmarks.settings import Settings
from pelton_cli.bench.workloads import Job, Timing
from pelton_engine.engine import Adapters, Engine, SamplingParams


def workloads(settings: Settings) -> None:
    engine = Engine(settings.engine_options())
    for workload in settings.workloads:
        if not workload.http:
            settings.measure("embedded", workload, partial(send, engine))


def send(engine: Engine, jobs: Sequence[Job], adapter: Adapters = "") -> list[Timing]:
    """One timing for all the jobs."""
    prompts = [job.prompt_ids for job in jobs]
    params = [SamplingParams(**job.params) for job in jobs]
    sent = first_token = time.monotonic()
    tokens = 0
    for outputs in engine.stream(prompts, params, adapter):
        if not tokens:
            first_token = time.monotonic()
        tokens += sum(len(output.token_ids) for output in outputs)
    return [Timing(sent, first_token, time.monotonic(), tokens)]
