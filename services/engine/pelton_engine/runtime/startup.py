"""Makes a runner: loads the weights, sizes the cache from what is left, and captures the graphs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import (
    MAX_DRAFTS,
    NO_PROPOSALS,
    PAGE_TOKENS,
    Admission,
    Capacity,
    DrafterCapacity,
    Proposals,
    Span,
    StepPlan,
)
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
from pelton_engine.runtime.cache.kv_cache import CacheSizes, KvCache, unit_bytes
from pelton_engine.runtime.cache.rope_store import short_rope_tokens
from pelton_engine.runtime.cache.sizing import read_limits, size_cache
from pelton_engine.runtime.cache.store import Limits
from pelton_engine.runtime.cache.tiers.opening import open_copier
from pelton_engine.runtime.cache.tiers.sizing import size_tiers
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.graphs import covering
from pelton_engine.runtime.memory import free_bytes, release_freed_host_memory
from pelton_engine.runtime.runner import Facts, Model, Runner
from pelton_engine.runtime.sampling.logprobs import Logprobs
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.speculative.loading import DrafterLoader
from pelton_engine.runtime.updater import LocalUpdater
from pelton_engine.runtime.vision.loading import TowerLoader
from pelton_kernels.cpu.threads import usable_cores
from pelton_kernels.types import StepShape

# The least time that a token adds to a decode step, as a share of an empty one.
_ROW_COST = {"cuda": 0.002, "cpu": 0.03}
# Larger steps are bound by arithmetic, so drafts would cost in full.
_DRAFT_ROWS = {"cuda": 256, "cpu": 64}


def open_source(folder: Path, options: EngineOptions) -> WeightSource:
    source = RandomWeights(folder) if options.random_weights else Checkpoint(folder)
    if options.kv_dtype == "fp8" and isinstance(source, Checkpoint):
        source.use_kv_scales()
    source.spec = source.spec.within(options.max_context)
    return source


def start_runner(
    whole: WeightSource, options: EngineOptions, ranks: Ranks
) -> tuple[Runner, LocalUpdater]:
    source = ranks.shard(whole)
    drafter_loader = DrafterLoader(whole, options, ranks)
    spec = source.spec
    limits = read_limits(spec, options, drafter_loader.choice.layers(spec))
    tower_loader = TowerLoader(whole, options, limits, ranks)
    limits = tower_loader.limits
    device, dtype = limits.device, limits.dtype
    tiers = size_tiers(options, unit_bytes(spec, limits), device, ranks.least)
    ops, capturer = devices.load_backend(spec, options, device, dtype)
    sampled_rows = _sampled_rows(options, limits)
    captures = options.graphs and ranks.size == 1  # no collective is captured
    useful = [*capturer.shapes, *(capturer.drafted_shapes if drafter_loader.capacity else ())]
    shapes = covering(useful, sampled_rows, limits.step_tokens) if captures else []
    logit_rows = max([sampled_rows, *(shape.rows for shape in shapes if not shape.selects)])

    formats = devices.choose_format(options, device, source.quantization)
    weights = ModelWeights(Loader(source, ops, device, dtype, *formats), ranks)
    step_rows = limits.step_tokens + 2 * limits.uncut_tokens  # two prompts may overrun a step
    cos_sin = CosSinCache(limits.context, device, step_rows if limits.shifts_rope else 0)
    most_rows = max([step_rows, logit_rows, *(shape.rows for shape in shapes)])
    decoder = Decoder(
        weights, cos_sin, drafter_loader.hidden_states(most_rows), tower_loader.decoder_parts()
    )
    vision = tower_loader.load(decoder.ops, cos_sin, most_rows)
    facts = Facts(
        device_name=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype_name=devices.describe_dtypes(options, device, dtype, source.quantization),
        repeatable=decoder.is_repeatable(max(step_rows, logit_rows), logit_rows),
        notes=[
            *source.notes,
            *tower_loader.notes,
            *devices.idle_options(options, device),
            *drafter_loader.choice.describe(options),
        ],
    )
    grammars = Grammars(source.folder, spec.vocab_size, limits.slots, usable_cores())
    tokenizer_size = read_tokenizer_size(source.folder, spec.vocab_size)
    sampler = Sampler(ops, grammars, limits, tokenizer_size, logit_rows)
    logprobs, cache = Logprobs(ops, limits.slots), KvCache(spec, limits, ops)
    drafter = drafter_loader.load(decoder, cos_sin, cache, sampler, capturer if captures else None)
    release_freed_host_memory()
    on_admission = [sampler.admit, logprobs.admit, drafter.admit, vision.admit]
    if lora := LoraSlots(weights, options, free_bytes(device)) if options.max_loras else None:
        on_admission.append(lora.admit)
    forward = Forward(weights, decoder, sampler, logit_rows)
    held = [weights, *filter(None, [vision.weights])]
    copier = open_copier(options, tiers, cache, held, [facts.device_name, facts.dtype_name])
    model = Model(forward, logprobs, cache, capturer, drafter, vision, on_admission, copier)

    if device.type == "cuda":
        _rehearse(model, shapes, limits, facts, drafter_loader.capacity)
    sizes = size_cache(
        spec, options, model.cache.groups, limits, ranks.least, tower_loader.working_bytes
    )
    facts.notes.extend(store.explain(units) for store, units in sizes.units.items())
    capacity = _capacity(spec, options, limits, sizes, sampled_rows)
    capacity = replace(
        capacity, drafter=drafter_loader.capacity, tiers=tiers, tower=tower_loader.capacity
    )
    runner = Runner(model, sizes, shapes, capacity, facts)
    return runner, LocalUpdater(weights, lora, runner, vision.weights)


def _sampled_rows(options: EngineOptions, limits: Limits) -> int:
    if options.speculate == "off":
        return limits.slots
    useful = min(limits.slots * (1 + MAX_DRAFTS), _DRAFT_ROWS[limits.device.type])
    return max(limits.slots, useful)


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


def _rehearse(
    model: Model,
    shapes: Sequence[StepShape],
    limits: Limits,
    facts: Facts,
    drafter: DrafterCapacity | None,
) -> None:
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
    groups, proposals = [None] * len(model.cache.groups), NO_PROPOSALS
    if drafter and length + 2 <= context:
        proposals = Proposals(1, range(min(slots, model.forward.most_logit_rows // 2)))
    runner.launch(StepPlan(0, spans, admissions, (), groups, proposals)).wait()
