"""Makes the runner of a model that embeds or reranks."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from pelton_common.retrieval import EMBED, Retrieval
from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import Admission, Capacity, Span, StepPlan, StepRunner
from pelton_engine.core.pooling import MAX_PACKED_TEXTS, MAX_PACKED_TOKENS, PoolingChecker
from pelton_engine.core.request import Pooling, Request
from pelton_engine.model.encoder.text import TextEncoder
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.random_weights import RandomWeights
from pelton_engine.model.ranks import Ranks
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.memory import release_freed_host_memory
from pelton_engine.runtime.pooling.decoder_runner import DecoderRunner
from pelton_engine.runtime.pooling.encoder_runner import EncoderRunner
from pelton_engine.runtime.pooling.readout import Readout
from pelton_engine.runtime.preflight import check_room
from pelton_engine.runtime.runner import Facts
from pelton_engine.runtime.startup import open_source, start_runner

# On an H100, tiles of 128 tokens come out even over its multiprocessors.
_STEP_TOKENS = {"cuda": 132 * 128, "cpu": 1024}
_ADMITTED_PACKS = 64  # an encoder's pages take no memory, and only bound what is admitted


class Started(NamedTuple):
    runner: StepRunner
    checker: PoolingChecker
    facts: Facts


def start_decoder(folder: Path, options: EngineOptions, retrieval: Retrieval) -> Started:
    options = replace(options, speculate="off", language_model_only=True)
    source = open_source(folder, options)
    check_room(source.spec, options, source.quantization)
    runner, _ = start_runner(source, options, Ranks())
    facts = Facts(runner.device_name, runner.dtype_name, runner.repeatable, runner.notes)
    sizes = (source.spec.vocab_size, runner.capacity.max_context)
    checker = _checker(*sizes, source.spec.hidden_size, retrieval)
    return Started(DecoderRunner(runner, Readout(retrieval, source)), checker, facts)


def start_encoder(
    folder: Path, options: EngineOptions, retrieval: Retrieval, spec: TextEncoderSpec
) -> Started:
    device, dtype = devices.choose_device(options)
    devices.check_encoder_support(spec.encoder, device)
    reader = RandomWeights if options.random_weights else Checkpoint
    source = reader(folder, spec.outline, spec.table)
    ops, capturer = devices.load_backend(spec.outline, options, device, dtype)
    weights = ModelWeights(Loader(source, ops, device, dtype), Ranks())
    model = TextEncoder(weights, spec, retrieval.pooling)
    release_freed_host_memory()

    on_gpu, context = device.type == "cuda", spec.context(retrieval.max_tokens, options.max_context)
    tokens = options.step_tokens or _STEP_TOKENS[device.type]
    pages = _ADMITTED_PACKS * pages_for(max(context, MAX_PACKED_TOKENS)) + options.max_running
    capacity = Capacity(pages, options.max_running, context, tokens, tokens, overlaps=on_gpu)
    graphs = capturer if on_gpu and options.graphs else None
    runner = EncoderRunner(model, Readout(retrieval, source), capacity, device, graphs)
    if on_gpu:
        _rehearse(runner)
    facts = Facts(
        device_name=torch.cuda.get_device_name() if on_gpu else "cpu",
        dtype_name=devices.describe_dtypes(options, device, dtype, source.quantization),
        repeatable=model.is_repeatable(tokens + 2 * context),
        notes=source.notes,
    )
    checker = _checker(spec.vocab_size, context, spec.encoder.hidden_size, retrieval)
    return Started(runner, replace(checker, max_texts=MAX_PACKED_TEXTS), facts)


def _checker(vocab_size: int, context: int, width: int, retrieval: Retrieval) -> PoolingChecker:
    dimensions = min(width, retrieval.dimensions or width) if retrieval.task == EMBED else 1
    return PoolingChecker(vocab_size, context, task=retrieval.task, dimensions=dimensions)


def _rehearse(runner: EncoderRunner) -> None:
    """A full step claims its memory, so that no later one waits for that, or lacks it."""
    capacity = runner.capacity
    lengths = [capacity.max_context] * (2 + capacity.step_tokens // capacity.max_context)
    request = Request(0, [0] * sum(lengths), 1, pooling=Pooling(lengths))
    span = Span(0, 0, request.prompt_ids, (), 1)
    runner.launch(StepPlan(0, [span], [Admission(0, request, ())])).wait()
