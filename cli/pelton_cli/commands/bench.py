"""The `bench` subcommand: times workloads on a server, by default one of its own."""

import argparse
import asyncio
import json
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tqdm import tqdm

from pelton_cli.bench import repeatability, results
from pelton_cli.bench.clients import Clients
from pelton_cli.bench.probe import Found, probe
from pelton_cli.bench.target import BenchError, Target
from pelton_cli.bench.workloads import ALL_WORKLOADS, STANDARD, Workload
from pelton_cli.commands import own_server
from pelton_cli.options import flags
from pelton_common.errors import StartupError

_PROMPTS = {"ids": "token IDs", "text": "words", "chat": "words in a chat"}
_VLLM_MODES = ("serve", "throughput", "latency")


def bench(args: argparse.Namespace) -> None:
    _check_options(args)
    with _server(args) as given:
        try:
            found = asyncio.run(probe(given, "ids" if args.grpc else args.prompts))
        except BenchError as error:
            raise StartupError(str(error)) from None
        if found.context is None:
            found = replace(found, context=args.max_context)
        report = _measure(args, found)
    if args.output:
        print(f"Saved as {args.output}", file=sys.stderr)
    _raise_failures(report, found)


def _check_options(args: argparse.Namespace) -> None:
    if args.model in _VLLM_MODES and not Path(args.model).exists():
        raise StartupError(f"`pelton bench` has no mode {args.model!r}: give a model, or --url")
    if args.grpc and not args.url:
        raise StartupError("--grpc is the port of a running server: give its --url too")
    if args.grpc and args.prompts not in ("auto", "ids"):
        raise StartupError(f"--grpc sends token IDs: drop it, or --prompts {args.prompts}")
    if args.output and (Path(args.output).is_dir() or not Path(args.output).parent.is_dir()):
        raise StartupError(f"--output {args.output} must name a file, in a folder that exists")
    if args.tls_ca:
        try:
            ssl.create_default_context(cafile=args.tls_ca)
        except OSError:
            raise StartupError(f"--tls-ca {args.tls_ca} holds no PEM certificate") from None
    for flag in flags.LAUNCHED if args.url else ():
        if flag.name not in ("api_key", "max_context") and getattr(args, flag.name) != flag.default:
            print(f"pelton: {flag.option} is ignored: --url starts no server", file=sys.stderr)


@contextmanager
def _server(args: argparse.Namespace) -> Iterator[Target]:
    if args.url:
        url = args.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        url = url if urlsplit(url).path else f"{url}/v1"
        yield Target(url, args.model or "", args.timeout, args.grpc, args.api_key, args.tls_ca)
    else:
        with own_server.launch(args.model, args) as client:
            yield Target(client.url, client.model, args.timeout, api_key=args.api_key)


def _measure(args: argparse.Namespace, found: Found) -> dict[str, Any]:
    """Each result is printed and saved once it is known, so that Ctrl-C loses none."""
    target = found.target
    report: dict[str, Any] = {
        "date": time.strftime("%Y-%m-%d"),
        "url": target.url,
        "grpc": target.grpc_address,
        "model": target.model,
        "prompts": target.prompts,
        "scale": args.scale,
        "workloads": {},
        "repeatability": None,
    }
    _save(report, args.output)
    print(f"{target.model} at {args.grpc or target.url}, with random {_PROMPTS[target.prompts]}")
    if args.scale == 1:
        print("The full sizes are for a GPU. On a CPU, add --scale 0.1", file=sys.stderr)
    print(f"\n{results.heading()}", flush=True)
    with Clients(target, args.clients) as clients:
        for name in args.workloads or [workload.name for workload in STANDARD]:
            result = _run(ALL_WORKLOADS[name].scaled(args.scale), args.runs, clients, found)
            report["workloads"][name] = result
            _save(report, args.output)
            print(results.row(name, result), flush=True)
    if args.check_bits:
        report["repeatability"] = _check_bits(found)
        _save(report, args.output)
    return report


def _run(workload: Workload, runs: int, clients: Clients, found: Found) -> results.Result:
    if why := _why_it_does_not_fit(workload.context, found):
        return {"skipped": why}
    passes = [workload.warm_up(), *[workload] * runs]
    total = sum(each.output_tokens for each in passes)
    every = 0.1 if sys.stderr.isatty() else 10  # seconds; a log keeps each state of the bar
    timings, done = [], 0
    # With miniters=0 the bar's clock moves even while a long prompt is read.
    pace: dict[str, Any] = {"mininterval": every, "delay": every, "miniters": 0, "smoothing": 0}
    with tqdm(desc=workload.name, total=total, unit="tok", leave=False, **pace) as bar:

        def show(tokens: int) -> None:
            bar.update(min(done + tokens, total) - bar.n)

        try:
            for each in passes:
                jobs = each.jobs(found.vocab_size)
                timings.append(clients.send(jobs, http=workload.http, on_progress=show))
                done += each.output_tokens
        except BenchError as error:
            return {"failed": str(error)}
    return results.summarize(workload, timings[1:])


def _check_bits(found: Found) -> dict[str, Any]:
    if why := _why_it_does_not_fit(repeatability.CONTEXT, found):
        print(f"\nAnswers under load were not checked: {why}")
        return {"skipped": why}
    print("\nComparing answers alone and under load ...", file=sys.stderr)
    try:
        verdict = asyncio.run(repeatability.check(found.target, found.vocab_size))
    except BenchError as error:
        print(f"Answers under load could not be checked: {error}")
        return {"failed": str(error)}
    print(results.describe(verdict), flush=True)
    return {"same": verdict.same, **asdict(verdict)}


def _why_it_does_not_fit(tokens: int, found: Found) -> str | None:
    if found.context is None or tokens <= found.context:
        return None
    return f"it needs a context of {tokens:,} tokens, and the server has {found.context:,}"


def _save(report: dict[str, Any], path: str | None) -> None:
    if path:
        try:
            Path(path).write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            raise StartupError(f"--output {path}: {error.strerror}") from None


def _raise_failures(report: dict[str, Any], found: Found) -> None:
    bits = report["repeatability"] or {}
    outcomes = report["workloads"] | {"the check of answers": bits}
    if failed := [name for name, outcome in outcomes.items() if "failed" in outcome]:
        raise StartupError(f"these failed: {', '.join(failed)}")
    if all("skipped" in outcome for outcome in report["workloads"].values()):
        raise StartupError("no workload fits the server's context: lower --scale")
    if found.is_pelton and bits.get("same") is False:  # others do not promise it
        raise StartupError("pelton's answers changed under load")
