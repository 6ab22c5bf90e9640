"""The workloads on the embedded Engine. What the server gets less is the cost of serving."""

import argparse
import time
from collections.abc import Sequence
from functools import partial

from benchmarks.settings import Settings
from benchmarks.workloads import Job, Timing
from pelton_cli import flags
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions


def workloads(settings: Settings) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_flags(parser, flags.ENGINE)
    args, _ = parser.parse_known_args(settings.serve_args)
    engine = Engine(flags.options_from(args, EngineOptions, model=str(settings.checkpoint)))
    for workload in settings.workloads:
        if not workload.http:
            settings.measure("embedded", workload, partial(send, engine))


def send(engine: Engine, jobs: Sequence[Job]) -> list[Timing]:
    """One timing for all the jobs."""
    prompts = [job.prompt_ids for job in jobs]
    params = [SamplingParams(**job.params) for job in jobs]
    sent = first_token = time.monotonic()
    tokens = 0
    for outputs in engine.stream(prompts, params):
        if not tokens:
            first_token = time.monotonic()
        tokens += sum(len(output.token_ids) for output in outputs)
    return [Timing(sent, first_token, time.monotonic(), tokens)]
