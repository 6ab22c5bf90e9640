"""Runs step plans on the device. Launching a step only enqueues it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.pages import pages_for
from pelton_engine.core.plan import PAGE_TOKENS, Capacity, Span, StepPlan
from pelton_engine.grammar.client import Grammars
from pelton_engine.model.checkpoint import Checkpoint
from pelton_engine.model.decoder import Decoder, Unfinished
from pelton_engine.model.rope import turn_table
from pelton_engine.model.weights import load_weights, padded_vocab_size
from pelton_engine.options import EngineOptions
from pelton_engine.parallel.group import Group
from pelton_engine.parallel.shard import shard_ops
from pelton_engine.runtime.device import (
    choose_device,
    choose_kv_dtype,
    describe_dtypes,
    load_ops,
    token_budgets,
)
from pelton_engine.runtime.graphs import PromptGraphs, SamplingGraphs, Scratch, covering
from pelton_engine.runtime.launched import Launched
from pelton_engine.runtime.memory import allocate_pool, pool_pages, release_freed_host_memory
from pelton_engine.runtime.rows import BlockTables, Rows
from pelton_engine.runtime.sampler import Report, Sampler
from pelton_engine.runtime.steering import Steering
from pelton_engine.runtime.transfer import upload
from pelton_kernels.cpu_threads import usable_cores
from pelton_kernels.types import Batch, Ints, Residual

# The time that a token adds to a decode step, as a share of an empty one. It sizes drafts.
_ROW_COST = {"cuda": 0.03, "cpu": 0.06}
_DRAFT_ROWS = 32  # however few the slots


class Runner:
    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, group: Group | None = None
    ) -> None:
        """With a `group`, this is one rank of several, and `checkpoint` is its shard."""
        config = checkpoint.config
        device, dtype = choose_device(options)
        self.device_name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
        self.dtype_name = describe_dtypes(options, dtype)
        self._device = device
        self._vocab_size = config.vocab_size
        self._ops = load_ops(config, options, device, dtype)
        if group:
            self._ops = shard_ops(self._ops, group, config.vocab_size)

        context = min(config.max_context, options.max_context or config.max_context)
        weights = load_weights(checkpoint, self._ops, turn_table(config, context, device), dtype)
        release_freed_host_memory()
        self._decoder = Decoder(weights, self._ops)
        self.repeatable = self._ops.is_repeatable(weights.one_of_each_shape())

        step_tokens, shared_step_tokens = token_budgets(config, options, device)
        step_tokens = options.step_tokens or step_tokens
        slots = options.max_running  # one more, past these, is scratch
        sampled_rows = max(slots, _DRAFT_ROWS) if options.speculate else slots
        sizes = covering(self._ops.graph_sizes, sampled_rows) if options.graphs else []
        prompt_sizes = covering(self._ops.prompt_graph_sizes, step_tokens) if options.graphs else []
        self._tables = BlockTables(slots + 1, context, device)
        self._sampler = Sampler(self._ops, slots + 1)
        self._last_tokens = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self.grammars = Grammars(checkpoint.folder, config.vocab_size, slots, usable_cores())
        self._steering = Steering(
            self._ops, self.grammars, self._last_tokens, config.vocab_size, context
        )
        self._chosen = torch.zeros(max([sampled_rows, *sizes]), dtype=torch.int32, device=device)
        self._logits = torch.empty(
            len(self._chosen), padded_vocab_size(config.vocab_size), dtype=dtype, device=device
        )
        kept = partial(self._logits.new_zeros, max(sizes, default=0))
        self._kept = Unfinished(  # what a prompt step leaves for its ending
            Residual(kept(config.hidden_size)), kept(config.query_heads, config.head_size)
        )

        kv_dtype = choose_kv_dtype(options, dtype)
        if device.type == "cuda":
            self.kv = allocate_pool(config, 1, kv_dtype, device)
            # Graphs share their memory, so the largest claims it before the pool is sized.
            self._record(Scratch(self._tables.on_device, slots, 0), [], prompt_sizes[-1:])
            self._rehearse(step_tokens, context, slots)
        pages = pool_pages(config, options, kv_dtype, device)
        if group:
            pages = group.least(pages)
        self.kv = allocate_pool(config, pages + 1, kv_dtype, device)  # the last page is scratch
        self._record(Scratch(self._tables.on_device, slots, pages), sizes, prompt_sizes)
        self.capacity = Capacity(
            pages=pages,
            slots=slots,
            max_context=min(context, pages * PAGE_TOKENS),
            step_tokens=step_tokens,
            shared_step_tokens=min(step_tokens, shared_step_tokens),
            overlaps=device.type == "cuda",
            sampled_rows=sampled_rows,
            row_cost=_ROW_COST[device.type],
        )

    def launch(self, plan: StepPlan) -> Launched:
        for admission in plan.admissions:
            self._sampler.admit(admission)
            self._steering.admit(admission)
        rows = self._tables.lay_out(plan)
        return self._launch_recorded(rows) or self._launch_unrecorded(rows)

    def _launch_recorded(self, rows: Rows) -> Launched | None:
        """A step that samples every row is one recording. Any other takes two."""
        decodes = len(rows.tokens) == rows.logit_rows.sum()
        indices, wanted = (None, rows) if decodes else rows.wanted()
        if self._sampler.is_scored(wanted).any():
            return None
        if indices is not None and not self._prompt_graphs.replay(rows, indices):
            return None
        settings = self._sampler.settings(wanted.slots, wanted.positions)
        graphs = self._decode_graphs if decodes else self._ending_graphs
        if len(settings) and not graphs.replay(wanted, settings):
            return None  # writing the same KV again does no harm
        return self._finish(wanted.slots, settings, rows.logit_rows, [])

    def _decode_step(self, tokens: Tensor, batch: Batch, settings: Tensor) -> None:
        self._sample(self._decoder.finish(self._write_kv(tokens, batch), batch, self.kv), settings)

    def _prompt_step(self, tokens: Tensor, batch: Batch, wanted: Tensor) -> None:
        (stream, q), kept = self._write_kv(tokens, batch), self._kept.take(slice(len(wanted)))
        torch.index_select(stream.values, 0, wanted, out=kept.stream.values)
        torch.index_select(q, 0, wanted, out=kept.q)

    def _ending_step(self, _tokens: Tensor, batch: Batch, settings: Tensor) -> None:
        kept = self._kept.take(slice(len(settings)))
        self._sample(self._decoder.finish(kept, batch, self.kv), settings)

    def _write_kv(self, tokens: Tensor, batch: Batch) -> Unfinished:
        return self._decoder.write_kv(tokens, self._last_tokens, batch, self.kv)

    def _launch_unrecorded(self, rows: Rows) -> Launched:
        indices, wanted = rows.wanted()
        scored = self._sampler.is_scored(wanted)
        span_of_row = np.arange(len(wanted.logit_rows), dtype=np.int32).repeat(wanted.logit_rows)
        slots = wanted.slots[~scored]
        settings = self._sampler.settings(slots, wanted.positions[~scored])
        tokens, wanted_rows, device_settings = upload(
            [rows.tokens, indices, settings], self._device
        )
        unfinished = self._write_kv(tokens, self._batch(rows)).take(wanted_rows)
        prompt_reports = []
        if len(indices):
            stream = self._decoder.finish(unfinished, self._batch(wanted), self.kv)
            if scored.any():
                prompt_reports = self._score(stream, wanted, _where(scored), span_of_row)
                stream = stream.take(*upload([_where(~scored)], self._device))
            if len(slots):
                self._sample(stream, device_settings)
        counts = np.bincount(span_of_row[~scored], minlength=len(wanted.logit_rows))
        return self._finish(slots, settings, counts.astype(np.int32), prompt_reports)

    def _batch(self, rows: Rows) -> Batch:
        work = self._ops.plan_attention(rows.spans)
        positions, slots, cache_rows, *device_work = upload(
            [rows.positions, rows.slots, rows.cache_rows, *work], self._device
        )
        return Batch(positions, slots, cache_rows, self._tables.on_device, tuple(device_work))

    def _project(self, stream: Residual) -> Tensor:
        logits = self._logits[: len(stream.values)]
        self._decoder.logits(stream, logits)
        return logits[:, : self._vocab_size]

    def _sample(self, stream: Residual, settings: Tensor) -> None:
        chosen = self._chosen[: len(settings)]
        self._ops.sample(self._project(stream), settings, self._last_tokens, chosen)

    def _score(self, stream: Residual, rows: Rows, scored: Ints, spans: Ints) -> list[Report]:
        """In slices, so that scoring a prompt needs no more logits than a decode step."""
        reports = []
        for first in range(0, len(scored), len(self._logits)):
            part = scored[first : first + len(self._logits)]
            slots = rows.slots[part]
            targets = self._sampler.next_prompt_tokens(slots, rows.positions[part])
            indices, chosen = upload([part, targets], self._device)
            logits = self._project(stream.take(indices))
            reports += self._sampler.report(logits, chosen, slots, spans[part], prompt=True)
        return reports

    def _finish(
        self, slots: Ints, settings: Ints, counts: Ints, prompt_reports: list[Report]
    ) -> Launched:
        """`slots` has an entry per sampled row, and `counts` says how many each span has."""
        chosen, reports = self._chosen[: len(slots)], []
        if len(slots):
            self._steering.resample(self._logits[: len(slots)], slots, settings, chosen)
            logits = self._logits[: len(slots), : self._vocab_size]
            spans = np.arange(len(counts), dtype=np.int32).repeat(counts)
            reports = self._sampler.report(logits, chosen, slots, spans, prompt=False)
        return Launched(chosen, counts.tolist(), reports, prompt_reports)

    def _record(self, scratch: Scratch, sizes: list[int], prompt_sizes: list[int]) -> None:
        """The largest goes first, so that the others reuse its memory."""
        ops, rows = self._ops, len(self._kept.q)
        self._prompt_graphs = PromptGraphs(ops, self._prompt_step, prompt_sizes, scratch, rows)
        self._decode_graphs = SamplingGraphs(ops, self._decode_step, sizes, scratch)
        ending_sizes = sizes if prompt_sizes else []
        self._ending_graphs = SamplingGraphs(ops, self._ending_step, ending_sizes, scratch)

    def _rehearse(self, step_tokens: int, context: int, slots: int) -> None:
        """Run the largest step on one page, so that the pool is sized from what is really left."""
        torch.cuda.empty_cache()
        length = min(context, -(-step_tokens // slots))
        pages = [0] * pages_for(length)
        spans = [Span(slot, 0, [0] * length, pages, 1) for slot in range(slots)]
        self._launch_unrecorded(self._tables.lay_out(StepPlan(0, spans))).wait()


def _where(mask: Ints) -> Ints:
    return np.flatnonzero(mask).astype(np.int32)
