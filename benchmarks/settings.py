"""What every part of a run is given."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import Report
from benchmarks.shapes import Shape
from pelton_cli.bench.clients import Clients
from pelton_cli.bench.target import Target
from pelton_cli.bench.workloads import Job, Timing, Workload
from pelton_cli.options import flags
from pelton_engine.options import EngineOptions


@dataclass(frozen=True, slots=True)
class Settings:
    shape: Shape
    tokenizer: Path
    checkpoint: Path
    workloads: Sequence[Workload]  # already scaled
    scale: float
    runs: int
    clients: int  # processes
    timeout: float  # for one part, in seconds
    serve_args: Sequence[str]
    port: int
    http_port: int
    engine_port: int
    report: Report

    def engine_options(self) -> EngineOptions:
        """As `pelton serve` reads them from `serve_args` and the environment."""
        parser = argparse.ArgumentParser(allow_abbrev=False)
        flags.add_flags(parser, flags.ENGINE)
        args, _ = parser.parse_known_args(self.serve_args)
        return flags.options_from(args, EngineOptions, model=str(self.checkpoint))

    def start_clients(self) -> Clients:
        url, address = f"http://127.0.0.1:{self.http_port}/v1", f"127.0.0.1:{self.port}"
        return Clients(Target(url, str(self.checkpoint), self.timeout, address), self.clients)

    def measure(
        self, source: str, workload: Workload, run: Callable[[list[Job]], Sequence[Timing]]
    ) -> None:
        """Reports the median of several runs after a warm-up."""
        vocab_size = self.shape.vocab_size
        with self.report.attempt(f"{source} {workload.name}"):
            run(workload.warm_up().jobs(vocab_size))
            runs = [workload.figures(run(workload.jobs(vocab_size))) for _ in range(self.runs)]
            self.report.add_medians(source, runs)
