"""The subcommands that run services: serve, engine and tokenizer; and build."""

import argparse
import itertools
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from pelton_cli.options.flags import options_from
from pelton_cli.supervisor.supervisor import Child, Keep, Supervisor
from pelton_common.access import Access
from pelton_common.errors import EngineFailure, StartupError
from pelton_common.logs import configure_logs
from pelton_common.network import address, check_port
from pelton_common.retrieval import EMBED, GENERATE, RERANK
from pelton_engine.options import EngineOptions, ServiceOptions
from pelton_tokenizer.options import TokenizerOptions

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_FAILURE_GRACE_SECONDS = 5.0
_EXAMPLES = {
    EMBED: ("/v1/embeddings", '{"input": "A water wheel"}'),
    RERANK: ("/v1/rerank", '{"query": "Capital of France?", "documents": ["Oslo", "Paris"]}'),
}


def serve(args: argparse.Namespace, on_ready: Callable[[], None] = lambda: None) -> None:
    if args.engine_port in _ports(args).values():
        raise StartupError(f"--engine-port {args.engine_port} is also given as another port")
    for name in args.lora.keys() & (args.served_name or [args.model]):
        raise StartupError(f"--lora gives an adapter the model's own name, {name}; choose another")
    check_port(_LOOPBACK, args.engine_port)
    # Only this machine can reach the engine, so it takes the keys but needs no TLS.
    access = Access(args.api_key, control_key=args.control_key)
    service = options_from(
        args, ServiceOptions, host=_LOOPBACK, port=args.engine_port, access=access
    )
    engine = Child("the engine", partial(_run_engine, options_from(args, EngineOptions), service))
    _supervise(args, address(_LOOPBACK, args.engine_port), [engine], on_ready)


def tokenizer(args: argparse.Namespace) -> None:
    _supervise(args, args.engine, [], lambda: None)


def engine(args: argparse.Namespace) -> None:
    configure_logs(args.log_format)
    service = options_from(args, ServiceOptions, access=_access(args))
    where = f"  engine    {address(service.host, service.port)}"

    def report(news: str | Keep) -> None:
        if isinstance(news, str):
            print(news, where, sep="\n", flush=True)

    _run_engine(options_from(args, EngineOptions), service, report, None)


def build(args: argparse.Namespace) -> None:
    from pelton_kernels import build as kernels

    try:
        print(kernels.build(args.device, [a for archs in args.arch for a in archs.split(",")]))
    except kernels.KernelError as error:
        raise StartupError(str(error)) from None


def _supervise(
    args: argparse.Namespace,
    engine_address: str,
    engines: list[Child],
    on_ready: Callable[[], None],
) -> None:
    configure_logs(args.log_format)
    options = options_from(args, TokenizerOptions, engine=engine_address, access=_access(args))
    ports = _ports(args)
    for first, second in itertools.combinations(ports, 2):
        if ports[first] == ports[second]:
            raise StartupError(f"{first} and {second} are both {ports[first]}")
    for port in ports.values():
        check_port(options.host, port)
    names = [f"tokenizer worker {number + 1}" for number in range(args.workers)]
    workers = [Child(name, partial(_run_worker, options)) for name in names]
    announcer = _Announcer(options, workers, on_ready)
    grace = options.drain_delay + options.drain_timeout + _FAILURE_GRACE_SECONDS
    if sys.stderr.isatty():
        print(f"Loading {options.model} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="pelton-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        Supervisor([engines, workers], args.log_format, grace).run(announcer.update)


def _ports(args: argparse.Namespace) -> dict[str, int]:
    """Those of the tokenizer service, by option."""
    ports = {"--port": args.port, "--http-port": args.http_port}
    ports |= {"--health-port": args.health_port, "--metrics-port": args.metrics_port}
    return {option: port for option, port in ports.items() if port}


def _run_engine(
    options: EngineOptions, service: ServiceOptions, report: Callable[[Any], None], kept: Any
) -> None:
    from pelton_engine.service import serve as serve_engine
    from pelton_engine.service.control.journal import SupervisorCopy

    copy = SupervisorCopy(kept, lambda changes: report(Keep(changes)))
    try:
        serve_engine(options, service, lambda info: report(_describe(info)), copy)
    except EngineFailure as error:
        raise StartupError(str(error)) from None


def _run_worker(options: TokenizerOptions, report: Callable[[Any], None], _kept: None) -> None:
    from pelton_tokenizer import worker

    worker.serve(
        options, lambda task, chats, info: report((task, chats, _describe(info) if info else None))
    )


def _describe(info: Any) -> str:
    same = ", the same answers under any load" if info.repeatable else ""
    doing = "needs an update before it can serve" if info.state == "lost" else "is serving"
    below = info.cache_tiers[1:]
    tiers = [f"\n  KV {tier.name:<7}up to {tier.capacity_bytes / 2**30:.3g} GiB" for tier in below]
    opening = f"pelton {doing} {info.model}\n  device    {info.device}, {info.dtype}{same}\n"
    if info.task == EMBED:
        sizes = f"{info.max_context:,} tokens, in {info.dimensions:,} dimensions"
        return f"{opening}  embeds    texts of up to {sizes}"
    if info.task == RERANK:
        return f"{opening}  reranks   pairs of up to {info.max_context:,} tokens"
    return (
        f"{opening}"
        f"  KV cache  {info.total_pages * info.page_tokens:,} tokens; "
        f"a request may use {info.max_context:,}{''.join(tiers)}"
    )


class _Announcer:
    """Says once, for all the workers, what each of them reports."""

    def __init__(
        self, options: TokenizerOptions, workers: list[Child], on_ready: Callable[[], None]
    ) -> None:
        self._on_ready = on_ready
        self._options = options
        self._workers = workers
        self._listening = self._serving = False

    def update(self) -> None:
        reports = [worker.report for worker in self._workers]
        if self._serving or None in reports:
            return
        task, chats, loaded = reports[0]
        if task == GENERATE and not self._listening and not chats:
            log.warning("the model has no chat template: chats need --chat-template FILE")
        self._listening = True
        if all(loaded for *_, loaded in reports):
            self._serving = True
            print(loaded, self._addresses(task, chats), sep="\n", flush=True)
            self._on_ready()

    def _addresses(self, task: str, chats: bool) -> str:
        options, access = self._options, self._options.access
        reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(options.host, options.host)
        command = ["pelton", "generate"]
        if (reachable, options.port) != (_LOOPBACK, TokenizerOptions(model="").port):
            command += ["--address", address(reachable, options.port)]
        command += ["--api-key", "KEY"] if access.api_key else []
        command += ["--tls-ca", "FILE"] if access.tls_cert else []
        command += ["What is the capital of France?"] if chats else ["--raw", "Once upon a time"]
        scheme = "https" if access.tls_cert else "http"
        if task in _EXAMPLES:
            route, body = _EXAMPLES[task]
            command = ["curl", f"{scheme}://{address(reachable, options.http_port)}{route}"]
            command += ["-H", "authorization: Bearer KEY"] if access.api_key else []
            command += ["-d", body]
        return (
            f"  gRPC      {address(options.host, options.port)}\n"
            f"  HTTP      {scheme}://{address(options.host, options.http_port)}/v1\n"
            f"  engine    {options.engine}\n"
            f"Try: {shlex.join(command)}"
        )


def _access(args: argparse.Namespace) -> Access:
    if bool(args.tls_cert) != bool(args.tls_key) or (args.tls_client_ca and not args.tls_cert):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    return options_from(args, Access)
