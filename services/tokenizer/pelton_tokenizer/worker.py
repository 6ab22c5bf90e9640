"""One process of the tokenizer service. Several of them share the gRPC and HTTP ports."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvloop

from pelton.v1.engine_pb2 import GetEngineInfoResponse
from pelton_common import heap
from pelton_common.access import Access
from pelton_common.checkpoint import TOKENIZER_FILES, adapter_given_as, find_checkpoint, read_json
from pelton_common.errors import CheckpointError
from pelton_common.serving import GrpcServer
from pelton_common.tracing import Tracer
from pelton_tokenizer.api.grpc_api import (
    CONTROL_SERVICE,
    RETRIEVAL_SERVICE,
    TEXT_SERVICE,
    TOKENIZER_SERVICE,
    add_services,
)
from pelton_tokenizer.api.http.routes import create_app, create_metrics_app
from pelton_tokenizer.api.http.server import HttpServer
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.options import TokenizerOptions
from pelton_tokenizer.pipeline import Pipeline
from pelton_tokenizer.telemetry import metrics
from pelton_tokenizer.telemetry.load_line import log_load
from pelton_tokenizer.telemetry.refusals import note_refusal
from pelton_tokenizer.text.prompts import PromptBuilder

_LAST_WRITE_SECONDS = 1.0  # for calls that have ended to deliver their status
_TIDY_SECONDS = 1.0


# Told the task, and whether there is a chat template: once listening, and as engines come and go.
OnStatus = Callable[[str, bool, GetEngineInfoResponse | None], None]


def serve(options: TokenizerOptions, on_status: OnStatus) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of the open calls."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the pipeline has its own threads
    template = options.chat_template or _adapters_template(options.model)
    folder = find_checkpoint(options.model, TOKENIZER_FILES)
    prompts = PromptBuilder(
        folder,
        template,
        options.template_date,
        options.default_chat_template_kwargs,
        options.constrain_tool_calls,
        options.mm_processor_kwargs,
    )
    heap.keep_little(8 << 20 if prompts.placer else 1 << 20)  # fresh pages would slow each image
    options = replace(options, checkpoint_stops=_stop_strings(folder))
    # A thread asks for the GIL only once another has held it this long without a break. A busy
    # loop breaks every few milliseconds, so at the default of 5 gRPC's thread could wait seconds.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # a full collection would otherwise walk every import, and stall the streams
    uvloop.run(_serve(options, prompts, on_status))


def _stop_strings(folder: Path) -> tuple[str, ...]:
    path = folder / "generation_config.json"
    given = read_json(path, optional=True).get("stop_strings") or []
    stops = given if isinstance(given, list) else [given]
    if not all(stop and isinstance(stop, str) for stop in stops):
        raise CheckpointError(f"{path}: stop_strings must be a text, or a list of texts")
    return tuple(stops)


def _adapters_template(model: str) -> str | None:
    """An adapter that is given as the model was trained with the template beside it."""
    folder = adapter_given_as(model, TOKENIZER_FILES)
    return str(path) if folder and (path := folder / "chat_template.jinja").exists() else None


async def _serve(options: TokenizerOptions, prompts: PromptBuilder, on_status: OnStatus) -> None:
    link = EngineLink(options, prompts.vocabulary.embedding_rows)
    pipeline = Pipeline(prompts, link, options)
    tracer = Tracer("pelton-tokenizer")
    app = create_app(pipeline, tracer, options)
    http_servers = [HttpServer(app, options.host, options.http_port, options.access)]
    if options.metrics_port:
        app = create_metrics_app(pipeline, tracer, options)
        http_servers.append(HttpServer(app, options.host, options.metrics_port, Access()))
    grpc = GrpcServer(
        options.host,
        options.port,
        [TEXT_SERVICE, RETRIEVAL_SERVICE, TOKENIZER_SERVICE, CONTROL_SERVICE],
        options.access,
        max_request_bytes=pipeline.max_chat_bytes,
        shared_port=True,
        on_refusal=partial(note_refusal, "grpc"),
    )
    add_services(grpc.server, pipeline, tracer)

    async def report_health() -> None:
        for service in ("", TEXT_SERVICE, RETRIEVAL_SERVICE, CONTROL_SERVICE):
            await grpc.set_serving(pipeline.ready, service)
        on_status(prompts.task, prompts.template is not None, link.info)

    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    await grpc.start()
    await grpc.set_serving(True, TOKENIZER_SERVICE)
    await report_health()
    async with asyncio.TaskGroup() as tasks:
        for http in http_servers:
            tasks.create_task(http.run())
        endless = [
            tasks.create_task(work) for work in (link.run(report_health), log_load(link), _tidy())
        ]
        graceful = await signals.get() == signal.SIGTERM
        pipeline.leaving = True
        await grpc.set_serving(False)
        await asyncio.sleep(options.drain_delay if graceful else 0)
        await pipeline.drain(options.drain_timeout if graceful else 0)
        for http in http_servers:
            http.stop(_LAST_WRITE_SECONDS)
        await grpc.stop(_LAST_WRITE_SECONDS)
        for task in endless:
            task.cancel()


async def _tidy() -> None:
    while True:
        await asyncio.to_thread(heap.release)
        metrics.mend_files()
        await asyncio.sleep(_TIDY_SECONDS)
