"""Measure pelton on the CPU: embedded, quantized, through gRPC, and beside an installed llama.cpp.

Each request has a 128-token prompt and 64 decode steps, with no drafts. The engines take turns, run
by run, so that a change in the machine's speed falls on all of them. Figures are medians, in tokens
a second.

A `--format` is measured on the model's shape with random weights: as a checkpoint would store it,
and again with the rest in int8, since a GGUF file's embedding is quantized too.
"""

import argparse
import json
import os
import random
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.checkpoint import make_checkpoint
from benchmarks.formats import FORMATS
from benchmarks.parts import embedded
from benchmarks.report import Report
from benchmarks.server import free_ports, process_tree, running_server
from benchmarks.settings import Settings
from benchmarks.shapes import Shape
from pelton_cli.bench.workloads import Job, Timing
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint, read_json
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions

PROMPT_TOKENS, DECODE_STEPS = 128, 64

Send = Callable[[Sequence[Job]], Sequence[Timing]]
Contender = Callable[[int], tuple[float, float]]  # requests -> prefill and decode rates


def main() -> None:
    args = parse_arguments()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # before torch loads, here and in the server
    settings = make_settings(args)
    report = settings.report
    command = shlex.join(["python", "-m", "benchmarks.cpu", *sys.argv[1:]])
    report.begin(command=command, hardware=processor(), threads=args.threads)

    with ExitStack() as stack:
        senders: dict[str, Send] = {}
        for name, options in embedded_engines(settings, args.format, stack).items():
            senders[name] = partial(embedded.send, Engine(options))
        server = stack.enter_context(running_server(settings))
        resident = sum(process.memory_info().rss for process in process_tree(server.pid))
        report.add("pelton", "start", server.start_seconds)
        report.add("pelton", "host_memory", resident / 1e6)
        senders["pelton"] = stack.enter_context(settings.start_clients()).send

        contenders: dict[str, Contender] = {}
        for name, send in senders.items():
            contenders[name] = partial(run_pelton, send, settings.shape.vocab_size)
            contenders[name](1)  # a warm-up
        for gguf in args.gguf:
            contenders[gguf.stem] = partial(run_llama_cpp, args.llama_cpp, gguf, args.threads)
        compare(contenders, args.requests, settings)
    print(f"\n{processor()}, {args.threads} threads\n{report.table()}\n\nSaved as {report.path}")


def embedded_engines(
    settings: Settings, formats: list[str], stack: ExitStack
) -> dict[str, EngineOptions]:
    plain = settings.engine_options()
    engines = {"embedded": plain, "int8": replace(plain, quantize="int8")}
    for format in formats:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        shape = settings.shape.with_values(quantization_config=FORMATS[format])
        make_checkpoint(folder, shape, settings.tokenizer)
        engines[format] = replace(plain, model=str(folder), random_weights=True)
        engines[f"{format}+int8"] = replace(engines[format], quantize="int8")
    return engines


def compare(contenders: dict[str, Contender], requests: list[int], settings: Settings) -> None:
    for count in requests:
        runs = [
            {name: run(count) for name, run in contenders.items()} for _ in range(settings.runs)
        ]
        figures = (f"prefill_{count}", f"decode_{count}")
        for name in contenders:
            settings.report.add_medians(
                name, [dict(zip(figures, run[name], strict=True)) for run in runs]
            )


def run_pelton(send: Send, vocab_size: int, count: int) -> tuple[float, float]:
    """Decoding is a later pass, which finds all but one token of each prompt in the cache."""
    prompts = [random.choices(range(vocab_size), k=PROMPT_TOKENS + 1) for _ in range(count)]

    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        params = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        timings = send([Job(prompt[:prompt_tokens], params) for prompt in prompts])
        if sum(timing.tokens for timing in timings) != count * new_tokens:
            raise RuntimeError(f"a request ended before its {new_tokens} tokens")
        return max(timing.ended for timing in timings) - min(timing.sent for timing in timings)

    prefill = count * PROMPT_TOKENS / seconds(PROMPT_TOKENS, 1)
    seconds(PROMPT_TOKENS + 1, 1)  # a recurrent state is kept only before a prompt's last token
    return prefill, count * DECODE_STEPS / seconds(PROMPT_TOKENS + 1, DECODE_STEPS)


def run_llama_cpp(folder: Path, gguf: Path, threads: int, count: int) -> tuple[float, float]:
    flags = {"-m": gguf, "-t": threads, "-tb": threads, "-c": max(8192, 256 * count)}
    flags |= {"-npp": PROMPT_TOKENS, "-ntg": DECODE_STEPS, "-npl": count}
    command = [str(folder / "llama-batched-bench"), "--output-format", "jsonl"]
    command += [str(word) for flag in flags.items() for word in flag]
    # Mapped, an expert's weights would be read from the disk while the clock runs.
    environment = os.environ | {"LLAMA_ARG_LOAD_MODE": "none"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    found = re.search(r'\{.*"speed_tg".*\}', done.stdout + done.stderr)
    if not found:
        raise SystemExit(f"llama.cpp gave no result for {gguf}:\n{done.stderr[-2000:]}")
    result = json.loads(found[0])
    return result["speed_pp"], result["speed_tg"]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else os.uname().machine


def make_settings(args: argparse.Namespace) -> Settings:
    folder = find_checkpoint(args.model, TOKENIZER_FILES, weights=True)
    port, http_port, engine_port = free_ports(3)
    return Settings(
        shape=Shape(read_json(folder / "config.json")),
        tokenizer=folder / "tokenizer.json",
        checkpoint=folder,
        workloads=(),
        scale=1,
        runs=args.runs,
        clients=1,
        timeout=180,
        serve_args=["--device=cpu", "--speculate=off"],
        port=port,
        http_port=http_port,
        engine_port=engine_port,
        report=Report(args.output),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--model", default=EngineOptions().model, help="default: %(default)s")
    add("--format", nargs="+", choices=FORMATS, default=[], help="quantized formats to add")
    add("--llama-cpp", type=Path, help="the folder that holds llama-batched-bench")
    add("--gguf", type=Path, nargs="+", default=[], help="the same model, converted for llama.cpp")
    add("--threads", type=int, default=2, help="for each engine (default: %(default)s)")
    add("--requests", type=int, nargs="+", default=[1, 8, 32], help="default: %(default)s")
    add("--runs", type=int, default=3, help="default: %(default)s")
    add("--output", type=Path, default="build/benchmark-cpu.json", help="default: %(default)s")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    for path in [args.llama_cpp / "llama-batched-bench", *args.gguf] if args.gguf else []:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if min(args.threads, args.runs, *args.requests) < 1:
        parser.error("--threads, --requests and --runs must be above 0")
    return args


if __name__ == "__main__":
    main()
