"""Measure pelton on a checkpoint of random weights, beside the hardware's limit.

parts:
  limit         copy bandwidth and matmul rate, and from them each workload's limit
  served        the workloads, timed by a client of TextService
  batch         mixed256 as a file, through `pelton batch` on the running server
  transformers  the workloads that take `transformers` only seconds
  embedded      the workloads on the embedded Engine, with no server
  adapters      chat32 on the embedded Engine over 8 adapters of rank 16, and with them idle
  update        the embedded Engine's update_weights, and its sleep and wake
  gap           the worst token gap of 32 streams when an 8,192-token prompt arrives
  images        the first token of 1 and of 64 requests with a JPEG, and 32 streams' gap meanwhile
  gpu-memory    GPU memory outside the KV pool
  host-memory   the server's memory and descriptors over 100,000 short requests
  start         launch to first token, with the kernels cached
  unbuilt       launch to first token, with an empty kernel cache

Arguments after `--` go to `pelton serve`, which drafts only if they have `--speculate`.
Each figure is printed and saved as soon as it is known.
"""

import argparse
import faulthandler
import multiprocessing
import os
import pkgutil
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.checkpoint import make_checkpoint
from benchmarks.report import Report
from benchmarks.server import free_ports, kill, process_tree, running_server
from benchmarks.settings import Settings
from benchmarks.shapes import SHAPES
from pelton_cli.bench.workloads import STANDARD, WORKLOADS

# By name, so that this process imports no torch and holds no GPU memory.
SERVER_PARTS = {
    "served": "benchmarks.parts.served:workloads",
    "batch": "benchmarks.parts.served:batch_file",
    "gap": "benchmarks.parts.served:worst_gap",
    "images": "benchmarks.parts.images:images",
    "gpu-memory": "benchmarks.parts.served:gpu_memory",
    "host-memory": "benchmarks.parts.served:host_memory",
}
TORCH_PARTS = {
    "limit": "benchmarks.parts.card:limits",
    "embedded": "benchmarks.parts.embedded:workloads",
    "adapters": "benchmarks.parts.training:adapters",
    "update": "benchmarks.parts.training:update",
    "transformers": "benchmarks.parts.baseline:workloads",
}
PARTS = [*SERVER_PARTS, *TORCH_PARTS, "start", "unbuilt"]


def main() -> int:
    args = parse_arguments()
    settings = make_settings(args)
    report = settings.report
    report.begin(
        command=shlex.join(["python", "-m", "benchmarks.serving", *sys.argv[1:]]),
        date=time.strftime("%Y-%m-%d"),
        shape=args.shape,
        scale=args.scale,
    )
    if args.peer:
        report.merge(args.peer)
    if TORCH_PARTS.keys() & args.parts:
        multiprocessing.set_forkserver_preload(["torch"])  # one import serves every part
    if isolated(settings, "checkpoint", "benchmarks.serving:prepare"):
        run_parts(settings, args.parts)
    print(f"\n{report.table()}\n\nSaved as {report.path}")
    failures = report.read()["failures"]
    for failure in failures:
        print(f"FAILED {failure[:200]}")
    return 1 if failures else 0


def run_parts(settings: Settings, parts: Collection[str]) -> None:
    report = settings.report
    if "unbuilt" in parts:
        with (
            report.attempt("unbuilt"),
            tempfile.TemporaryDirectory() as empty,
            running_server(settings, PELTON_KERNEL_CACHE=empty) as server,
        ):
            report.add("pelton", "start_unbuilt", server.start_seconds)
    # The first server may have to build the kernels, so `start` times a second one.
    if {*SERVER_PARTS, "start"} & set(parts):
        with report.attempt("server"), running_server(settings) as server:
            print(f"The server gave its first token after {server.start_seconds:.1f} s", flush=True)
            for part, function in SERVER_PARTS.items():
                if part in parts:
                    isolated(settings, part, function, server.pid)
    if "start" in parts:
        with report.attempt("start"), running_server(settings) as server:
            report.add("pelton", "start", server.start_seconds)
    for part, function in TORCH_PARTS.items():
        if part in parts:
            isolated(settings, part, function)


def isolated(settings: Settings, part: str, function: str, *args: object) -> bool:
    """Runs a part in its own process, which is ended at the time limit. True if it finished."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run_part, args=(function, settings, *args))
    process.start()
    try:
        process.join(settings.timeout)
    finally:
        # Read first, since printing the stacks of running threads can crash the part.
        if (status := process.exitcode) is None and process.pid:
            family = process_tree(process.pid)
            process.terminate()
            process.join(1)
            kill(family)
    if status != 0:
        why = f"exit status {status}" if status else f"over the limit of {settings.timeout:g} s"
        settings.report.fail(part, why)
    return status == 0


def _run_part(function: str, settings: Settings, *args: object) -> None:
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a part hangs
    pkgutil.resolve_name(function)(settings, *args)


def prepare(settings: Settings) -> None:
    make_checkpoint(settings.checkpoint, settings.shape, settings.tokenizer)


def make_settings(args: argparse.Namespace) -> Settings:
    shape = SHAPES[args.shape]
    if args.shape == "tiny":
        shape = shape.with_values(
            vocab_size=Tokenizer.from_file(str(args.tokenizer)).get_vocab_size()
        )
    port, http_port, engine_port = free_ports(3)
    return Settings(
        shape=shape,
        tokenizer=args.tokenizer,
        checkpoint=args.checkpoints / args.shape,
        workloads=[WORKLOADS[name].scaled(args.scale) for name in args.workloads],
        scale=args.scale,
        runs=args.runs,
        clients=args.clients,
        timeout=args.timeout,
        serve_args=["--random-weights", "--speculate=off", *args.serve_args],
        port=port,
        http_port=http_port,
        engine_port=engine_port,
        report=Report(args.output),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--tokenizer", type=Path, required=True, help="a tokenizer.json; see llama3_tokenizer.py")
    add("--shape", choices=SHAPES, default="1B", help="default: %(default)s")
    add(
        "--parts",
        nargs="*",
        choices=[*PARTS, "all"],
        default=["limit", "served", "transformers"],
        metavar="PART",
        help="or `all`; with none, only the checkpoint is made (default: %(default)s)",
    )
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, "all"],
        default=[workload.name for workload in STANDARD],
        metavar="NAME",
        help="of %(choices)s (default: the first ten)",
    )
    add("--runs", type=int, default=3, help="the figure is their median (default: %(default)s)")
    clients = min(6, max(1, (os.cpu_count() or 1) // 3))
    add("--clients", type=int, default=clients, help="client processes (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="shrinks request counts and lengths, for a CPU")
    add("--timeout", type=float, default=180, help="seconds for one part (default: %(default)s)")
    add("--peer", type=Path, help='figures to show too: {"engine": {"single": 639}}')
    add("--output", type=Path, default="build/benchmark.json", help="default: %(default)s")
    add("--checkpoints", type=Path, default="build/checkpoints", help="default: %(default)s")
    add("serve_args", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for path in filter(None, (args.tokenizer, args.peer)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if min(args.runs, args.clients, args.scale, args.timeout) <= 0:
        parser.error("--runs, --clients, --scale and --timeout must be above 0")
    args.parts = PARTS if "all" in args.parts else args.parts
    args.workloads = WORKLOADS if "all" in args.workloads else args.workloads
    return args


if __name__ == "__main__":
    sys.exit(main())
