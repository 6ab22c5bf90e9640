"""Makes a runner: loads the weights, sizes the cache from what is left, and captures the graphs."""

from collections.abc import Sequence
from pathlib import Path

import torch

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import PAGE_TOKENS, Admission, Capacity, Span, StepPlan
from pelton_engine.core.request import Request, Sampling
from pelton_engine.grammar.client import Grammars
from pelton_engine.lora.slots import LoraSlots
from pelton_engine.model.config.generation import read_tokenizer_size
from pelton_engine.model.decoder import Decoder
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.random_weights import RandomWeights
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.ranks import Ranks
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.kv_cache import CacheSizes, KvCache
from pelton_engine.runtime.cache.rope_store import short_rope_tokens
from pelton_engine.runtime.cache.sizing import read_limits, size_cache
from pelton_engine.runtime.cache.store import Limits
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.graphs import covering
from pelton_engine.runtime.memory import free_bytes, release_freed_host_memory
from pelton_engine.runtime.runner import Facts, Model, Runner
from pelton_engine.runtime.sampling.logprobs import Logprobs
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.updater import LocalUpdater
from pelton_kernels.cpu.threads import usable_cores
from pelton_kernels.types import StepShape

# The time that a token adds to a decode step, as a share of an empty one. It sizes drafts.
_ROW_COST = {"cuda": 0.03, "cpu": 0.06}
_DRAFT_ROWS = 32  # however few the slots


def open_source(folder: Path, options: EngineOptions) -> WeightSource:
    source = RandomWeights(folder) if options.random_weights else Checkpoint(folder)
    source.spec = source.spec.within(options.max_context)
    return source


def start_runner(
    whole: WeightSource, options: EngineOptions, ranks: Ranks
) -> tuple[Runner, LocalUpdater]:
    source = ranks.shard(whole)
    spec, limits = source.spec, read_limits(source.spec, options)
    device, dtype = limits.device, limits.dtype
    ops, capturer = devices.load_backend(spec, options, device, dtype)
    sampled_rows = max(limits.slots, _DRAFT_ROWS) if options.speculate else limits.slots
    captures = options.graphs and ranks.size == 1  # no collective is captured
    shapes = covering(capturer.shapes, sampled_rows, limits.step_tokens) if captures else []
    logit_rows = max([sampled_rows, *(shape.rows for shape in shapes if not shape.selects)])

    formats = devices.choose_format(options, device, source.quantization)
    weights = ModelWeights(Loader(source, ops, device, dtype, *formats), ranks)
    decoder = Decoder(weights, CosSinCache(limits.context, device))
    release_freed_host_memory()
    facts = Facts(
        device_name=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype_name=devices.describe_dtypes(options, device, dtype, source.quantization),
        repeatable=decoder.is_repeatable(max(limits.step_tokens, logit_rows), logit_rows),
        notes=[*source.notes, *devices.idle_options(options, device)],
    )
    grammars = Grammars(source.folder, spec.vocab_size, limits.slots, usable_cores())
    sampler = Sampler(ops, grammars, limits, read_tokenizer_size(source.folder, spec.vocab_size))
    logprobs = Logprobs(ops, limits.slots)
    on_admission = [sampler.admit, logprobs.admit]
    if lora := LoraSlots(weights, options, free_bytes(device)) if options.max_loras else None:
        on_admission.append(lora.admit)
    forward = Forward(weights, decoder, sampler, logit_rows)
    model = Model(forward, logprobs, KvCache(spec, limits, ops), capturer, on_admission)

    if device.type == "cuda":
        _rehearse(model, shapes, limits, facts)
    sizes = size_cache(spec, options, model.cache.groups, limits, ranks.least)
    facts.notes.extend(store.explain(units) for store, units in sizes.units.items())
    capacity = _capacity(spec, options, limits, sizes, sampled_rows)
    runner = Runner(model, sizes, shapes, capacity, facts)
    return runner, LocalUpdater(weights, lora, runner)


def _capacity(
    spec: ModelSpec, options: EngineOptions, limits: Limits, sizes: CacheSizes, sampled_rows: int
) -> Capacity:
    device, groups = limits.device, sizes.units.items()
    shared_step_tokens = devices.token_budgets(spec, options, device)[1]
    step_tokens = min([limits.step_tokens, *(store.step_tokens_for(n) for store, n in groups)])
    return Capacity(
        pages=sizes.pages,
        slots=min([limits.slots, *(store.slots_for(units) for store, units in groups)]),
        max_context=min(limits.context, sizes.pages * PAGE_TOKENS),
        step_tokens=step_tokens,
        shared_step_tokens=min(step_tokens, shared_step_tokens),
        overlaps=device.type == "cuda",
        sampled_rows=sampled_rows,
        row_cost=_ROW_COST[device.type],
        token_depth=devices.token_depth(spec, options, device, shared_step_tokens),
        groups=tuple(store.size(units) for store, units in groups),
        short_rope_tokens=short_rope_tokens(spec, limits),
    )


def _rehearse(model: Model, shapes: Sequence[StepShape], limits: Limits, facts: Facts) -> None:
    """Runs the costliest step on one page, so that the pool is sized from what is really left.

    Graphs share their memory, which the largest claims here.
    """
    slots, context, step_tokens, *_ = limits
    capacity = Capacity(0, slots, context, step_tokens, step_tokens)
    runner = Runner(model, model.cache.no_sizes, sorted(shapes)[-1:], capacity, facts)
    torch.cuda.empty_cache()
    length = min(context - 1, -(-step_tokens // slots)) or 1
    tokens, pages = [0] * length, [0] * pages_for(length)
    request = Request(0, tokens, 1, Sampling(logprobs=20))
    spans = [Span(slot, 0, tokens, pages, 1) for slot in range(slots)]
    admissions = [Admission(slot, request, ()) for slot in range(slots)]
    runner.launch(StepPlan(0, spans, admissions, (), [None] * len(model.cache.groups))).wait()
