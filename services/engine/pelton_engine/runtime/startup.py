"""Makes a runner: loads the weights, sizes the KV pool from what is left, and records the steps."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import torch

from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.plan import PAGE_TOKENS, Admission, Capacity, Span, StepPlan
from pelton_engine.core.request import Request, Sampling
from pelton_engine.grammar.client import Grammars
from pelton_engine.model.config.generation import read_tokenizer_size
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.random_weights import RandomWeights
from pelton_engine.model.loading.resident import ResidentLoader
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.groups import open_stores, read_limits
from pelton_engine.runtime.cache.store import Store
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.graphs import Graphs, Scratch, covering
from pelton_engine.runtime.lora_slots import Adapters
from pelton_engine.runtime.memory import (
    allocate_pages,
    full_layers,
    pool_budget,
    pool_pages,
    release_freed_host_memory,
)
from pelton_engine.runtime.runner import Facts, Runner
from pelton_engine.runtime.updater import LocalUpdater
from pelton_kernels.cpu.threads import usable_cores
from pelton_kernels.ops import Ops
from pelton_kernels.types import StepShape

# The time that a token adds to a decode step, as a share of an empty one. It sizes drafts.
_ROW_COST = {"cuda": 0.03, "cpu": 0.06}
_DRAFT_ROWS = 32  # however few the slots


class Peers:
    """The other runners that run each plan with this one. Here there are none."""

    def join(self, ops: Ops, vocab_size: int) -> Ops:
        """The ops, with results that take in the others' work."""
        return ops

    def share(self, whole: WeightSource) -> WeightSource:
        return whole

    def least(self, count: int) -> int:
        return count


def open_source(folder: Path, options: EngineOptions) -> WeightSource:
    source = RandomWeights(folder) if options.random_weights else Checkpoint(folder)
    source.spec = source.spec.within(options.max_context)
    return source


def start_runner(source: WeightSource, options: EngineOptions, peers: Peers) -> Runner:
    spec, limits = source.spec, read_limits(source.spec, options)
    slots, context, step_tokens, _, dtype, kv_dtype, device = limits
    own_ops = devices.load_ops(spec, options, device, dtype)
    adapters = Adapters(own_ops, options, device, peers.share) if options.max_loras else None
    ops = peers.join(cast(Ops, adapters.ops) if adapters else own_ops, spec.vocab_size)
    shared_step_tokens = devices.token_budgets(spec, options, device)[1]
    sampled_rows = max(slots, _DRAFT_ROWS) if options.speculate else slots
    shapes = covering(ops.step_shapes, sampled_rows, step_tokens) if options.graphs else []

    formats = devices.choose_format(options, device, source.quantization)
    load = ResidentLoader(source, ops, device, dtype, *formats)
    rows = max([sampled_rows, *(shape.rows for shape in shapes if not shape.narrows)])
    tokenizer_size = read_tokenizer_size(source.folder, spec.vocab_size)
    forward = Forward(load, context, slots + 1, rows, tokenizer_size)
    release_freed_host_memory()
    facts = Facts(
        device_name=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype_name=devices.describe_dtypes(options, device, dtype, source.quantization),
        repeatable=forward.decoder.is_repeatable(max(step_tokens, rows), rows),
        notes=[*source.notes, *devices.idle_options(options, device)],
    )
    grammars = Grammars(source.folder, spec.vocab_size, slots, usable_cores())
    stores = open_stores(spec, limits)
    runner = Runner(forward, stores, context, grammars, facts)
    if adapters:
        adapters.make_room(load)
        runner.on_admission.append(adapters.admit)
    made = weakref.proxy(runner)  # for functions that it keeps, so that dropping it frees it

    def take_pools(pages: int, units: Mapping[Store, int], shapes: Sequence[StepShape]) -> None:
        kept = allocate_pages(full_layers(spec), pages + 1, kv_dtype, device)  # one is scratch
        for store, count in units.items():
            kept |= store.allocate(count, ops)
        forward.kv = [kept.get(index) for index in range(len(spec.layers))]
        scratch = Scratch(made.tables.on_device, slots, pages, stores)
        made.graphs = Graphs(forward, shapes, scratch)

    def hold_pools(held: bool) -> None:
        """Graphs have the pools' addresses, so they go and come with them."""
        take_pools(*((pages, units, shapes) if held else (0, dict.fromkeys(stores, 0), [])))

    if device.type == "cuda":
        # Graphs share their memory, so the largest claims it before the pool is sized.
        take_pools(0, dict.fromkeys(stores, 0), sorted(shapes)[-1:])
        _rehearse(runner, step_tokens, context, slots)
    budget = pool_budget(options, device)
    units = {store: peers.least(store.units_within(budget)) for store in stores}
    taken = sum(store.bytes_for(count) for store, count in units.items())
    pages = peers.least(pool_pages(spec, options, kv_dtype, device, 0, taken))
    hold_pools(True)
    runner.updater = LocalUpdater(load, forward.decoder, adapters, hold_pools)
    runner.notes += [store.explain(count) for store, count in units.items()]
    step_tokens = min([step_tokens, *(store.step_tokens_for(n) for store, n in units.items())])
    runner.capacity = Capacity(
        pages=pages,
        slots=min([slots, *(store.slots_for(count) for store, count in units.items())]),
        max_context=min(context, pages * PAGE_TOKENS),
        step_tokens=step_tokens,
        shared_step_tokens=min(step_tokens, shared_step_tokens),
        overlaps=device.type == "cuda",
        sampled_rows=sampled_rows,
        row_cost=_ROW_COST[device.type],
        token_depth=devices.token_depth(spec, options, device, shared_step_tokens),
        groups=tuple(store.size(count) for store, count in units.items()),
    )
    return runner


def _rehearse(runner: Runner, step_tokens: int, context: int, slots: int) -> None:
    """Runs the costliest step on one page, so that the pool is sized from what is really left."""
    torch.cuda.empty_cache()
    length = min(context - 1, -(-step_tokens // slots)) or 1
    tokens, pages = [0] * length, [0] * pages_for(length)
    request = Request(0, tokens, 1, Sampling(frequency_penalty=1, logit_bias={0: 1}, logprobs=20))
    spans = [Span(slot, 0, tokens, pages, 1) for slot in range(slots)]
    admissions = [Admission(slot, request, ()) for slot in range(slots)]
    groups = [store.rehearsal(spans) for store in runner.stores]
    runner.launch(StepPlan(0, spans, admissions, (), groups)).wait()
