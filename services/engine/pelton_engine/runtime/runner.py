"""Runs step plans on the device. Launching a step only enqueues it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import Admission, Capacity, StepPlan
from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.step import Selection
from pelton_engine.runtime.batch import DeviceBatch, StepBatch, build_batch
from pelton_engine.runtime.cache.kv_cache import CacheSizes, KvCache
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.cache.tiers.copier import Copier
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.graphs import Graphs
from pelton_engine.runtime.launched import Launched
from pelton_engine.runtime.sampling.logprobs import LogprobReport, Logprobs
from pelton_engine.runtime.speculative.drafters import Drafter
from pelton_engine.runtime.vision.vision import Vision
from pelton_kernels.ops import GraphCapturer
from pelton_kernels.transfer import upload
from pelton_kernels.types import Flags, Ints, StepShape


class Facts(NamedTuple):
    """What the start-up lines say of a runner."""

    device_name: str
    dtype_name: str
    repeatable: bool
    notes: list[str]


class Model(NamedTuple):
    """What a runner is made of, whatever the size of its cache."""

    forward: Forward
    logprobs: Logprobs
    cache: KvCache
    capturer: GraphCapturer
    drafter: Drafter
    vision: Vision
    on_admission: Sequence[Callable[[Admission], None]]
    copier: Copier | None


class Runner:
    def __init__(
        self,
        model: Model,
        sizes: CacheSizes,
        shapes: Sequence[StepShape],
        capacity: Capacity,
        facts: Facts,
    ) -> None:
        self._forward, self._logprobs, self._cache, self._capturer = model[:4]
        self._drafter, self._on_admission = model.drafter, model.on_admission
        self.vision = model.vision
        self._sizes, self._shapes = sizes, shapes
        self.capacity, self.copier = capacity, model.copier
        self.device_name, self.dtype_name, self.repeatable, self.notes = facts
        self.grammars = model.forward.sampler.grammars
        self.hold_cache(True)

    @property
    def kv(self) -> list[Tensor]:
        """Each layer's pool of pages, if it has one."""
        return [kept for kept in self._cache.layers if isinstance(kept, Tensor)]

    def logits(self, rows: int) -> Tensor:
        """Of the step that was launched last."""
        return self._forward.logits(rows)

    def hold_cache(self, held: bool) -> None:
        """Takes the cache's memory, or frees it. Graphs have its addresses, and go with it."""
        self._graphs = Graphs(self._capturer, [], self._forward, self._cache)
        self._drafter.drop_graphs()
        self._cache.allocate(self._sizes if held else self._cache.no_sizes)
        if held:
            self._graphs = Graphs(
                self._capturer, self._shapes, self._forward, self._cache, self.vision.features
            )

    def launch(self, plan: StepPlan) -> Launched:
        forward, pending = self._forward, self._forward.sampler.pending
        for admission in plan.admissions:
            for admit in self._on_admission:
                admit(admission)
        self.vision.encode(plan.tower)
        if not plan.spans:
            return Launched(forward.tokens[:0], [], [], [], None)
        batch = build_batch(plan, self._cache, pending, self.vision)
        rows = batch.logits.rows
        scored = self._logprobs.is_scored(rows.slots, rows.positions)
        slots, spans = rows.slots[~scored], rows.span_of_row()[~scored]
        settings = forward.sampler.settings(slots, rows.positions[~scored])
        if plan.drafted:
            forward.sampler.follow_drafts(settings, plan.drafted, batch.all.rows)
        scores: list[LogprobReport] = []
        if scored.any() or not self._graphs.replay(batch, settings):
            scores = self._run_eagerly(batch, scored, settings)
        tokens = forward.tokens[: len(slots)]
        reports = self._logprobs.of_sampled(forward.logits(len(slots)), tokens, slots, spans)
        counts = np.bincount(spans, minlength=len(plan.spans))
        proposed = pending.proposed if plan.drafted else None
        launched = Launched(tokens, counts.tolist(), reports, scores, proposed)
        self._drafter.follow(plan, batch.all.rows, batch.indices_of(~scored))
        return launched

    def _run_eagerly(self, batch: StepBatch, scored: Flags, settings: Ints) -> list[LogprobReport]:
        """Scores the rows of logits that are `scored`, and samples the others."""
        forward, rows = self._forward, batch.logits.rows
        sizes = batch.shape.rows, max(1, len(rows.tokens))  # the ops take at least one row
        inputs = DeviceBatch(self._cache, forward.sampler, *sizes, batch, settings)
        stream, scores = forward.decoder.forward(inputs.inputs), []
        if scored.any():
            scores = self._score(stream, rows, _where(scored))
            stream = _select(stream, _where(~scored))
        if len(settings):
            forward.sample(stream, inputs.settings[: len(settings)])
        return scores

    def _score(self, stream: Stream, rows: Rows, scored: Ints) -> list[LogprobReport]:
        """In slices, so that scoring a prompt needs no more logits than a decode step."""
        reports, spans, most = [], rows.span_of_row(), self._forward.most_logit_rows
        for first in range(0, len(scored), most):
            part = scored[first : first + most]
            logits = self._forward.project(_select(stream, part))
            slots, positions = rows.slots[part], rows.positions[part]
            reports += self._logprobs.of_prompts(logits, slots, positions, spans[part])
        return reports


def _select(stream: Stream, rows: Ints) -> Stream:
    [indices] = upload([rows], stream.values.device)
    return stream.select(Selection(indices, {}))


def _where(mask: Flags) -> Ints:
    return np.flatnonzero(mask).astype(np.int32)
