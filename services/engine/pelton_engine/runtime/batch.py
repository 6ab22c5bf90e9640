"""A step's inputs: built once on the host, and written to the device for a graph or eagerly."""

from array import array
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import StepPlan
from pelton_engine.model.step import ImageFeatures, Selection, StepInputs
from pelton_engine.runtime.cache.kv_cache import KvCache
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.pending import PendingTokens
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.vision.vision import Vision
from pelton_kernels.transfer import overwrite
from pelton_kernels.types import AttentionPlan, Flags, Ints, Spans, StepShape, count_up

_NO_INTS = np.zeros(0, np.int32)
_NO_ROWS = Rows(Spans(_NO_INTS, _NO_INTS, _NO_INTS), _NO_INTS, _NO_INTS, _NO_INTS)


class PlannedRows(NamedTuple):
    rows: Rows
    plans: Sequence[AttentionPlan]  # one for each of the cache's stores


class StepBatch(NamedTuple):
    """On the host."""

    all: PlannedRows
    logits: PlannedRows  # the rows that need logits
    logits_indices: Ints | None  # None if all do
    images: ImageFeatures | None = None

    @property
    def shape(self) -> StepShape:
        kernels = reduce(or_, (plan.kernels for plan in (*self.all.plans, *self.logits.plans)))
        return StepShape(len(self.all.rows.tokens), kernels, self.logits_indices is not None)

    def indices_of(self, logit_rows: Flags) -> Ints:
        """Among all rows."""
        found = np.flatnonzero(logit_rows).astype(np.int32)
        return found if self.logits_indices is None else self.logits_indices[found]


def build_batch(
    plan: StepPlan, cache: KvCache, pending: PendingTokens, vision: Vision
) -> StepBatch:
    """Also enters the plan's pages in the cache's tables."""
    slots, starts, token_runs, _, logit_rows = zip(*plan.spans, strict=True)
    tokens = array("i")
    for run in token_runs:
        tokens.extend(run)
    spans = Spans(*np.array([slots, starts, list(map(len, token_runs))], np.int32))
    positions = count_up(spans.starts, spans.lengths)
    rows = Rows(
        spans, np.frombuffer(tokens, np.int32), positions, spans.slots.repeat(spans.lengths)
    )
    rows = rows._replace(tokens=pending.references(rows, bool(plan.drafted)))
    rows, images = vision.place(rows)
    cache.begin(plan, rows)
    every_row = PlannedRows(rows, cache.plan(rows))
    if sum(logit_rows) == len(tokens):
        return StepBatch(every_row, every_row, None, images)
    counts = np.array(logit_rows, np.int32)
    indices = count_up(spans.lengths.cumsum(dtype=np.int32) - counts, counts)
    trailing = Spans(spans.slots, spans.starts + spans.lengths - counts, counts)
    logits = Rows(trailing, rows.tokens[indices], positions[indices], rows.slots[indices])
    logits = logits._replace(last_keys={k: keys[indices] for k, keys in rows.last_keys.items()})
    return StepBatch(every_row, PlannedRows(logits, cache.plan(logits)), indices, images)


def idle_batch(shape: StepShape, logit_rows: int, cache: KvCache) -> StepBatch:
    """All padding, with room for the plans of any step of that shape."""
    every_row, logits = (
        PlannedRows(_NO_ROWS, cache.idle_plans(size, shape.kernels))
        for size in (shape.rows, logit_rows)
    )
    return StepBatch(every_row, logits, _NO_INTS if shape.selects else None)


class DeviceBatch:
    """Views of some words on the device. They are padded to fixed counts of rows."""

    def __init__(
        self,
        cache: KvCache,
        sampler: Sampler,
        rows: int,
        logit_rows: int,
        batch: StepBatch,
        settings: Ints,
        memory: Tensor | None = None,
    ) -> None:
        """It takes the layout of this batch. Graphs pass `memory` on, to share it."""
        self._cache, self._sampler = cache, sampler
        self._rows, self._logit_rows = rows, logit_rows
        self._selects = batch.logits_indices is not None
        runs = self._runs(batch, settings)
        self._starts = [[0, *accumulate(map(len, sections[:-1]))] for sections in runs]
        sizes = [sum(map(len, sections)) for sections in runs]
        if memory is None or memory.shape[1] < max(sizes):
            memory = torch.empty(2, max(sizes), dtype=torch.int32, device=cache.device)
        self.memory = memory
        self._write(runs)

        views = []
        for words, size, sections, planned in zip(memory, sizes, runs, batch[:2], strict=False):
            tokens, positions, slots, extra, *of_stores = words[:size].split_with_sizes(
                list(map(len, sections))
            )
            views.append((tokens, extra, cache.bind(of_stores, positions, slots, planned.plans)))
        (tokens, indices, groups), (_, device_settings, logits_groups) = views[0], views[-1]
        selection = Selection(indices, logits_groups) if self._selects else None
        self.inputs = StepInputs(
            tokens, sampler.pending.all, groups, cache.layers, selection, batch.images
        )
        self.settings = device_settings.view(logit_rows, -1)

    def write(self, batch: StepBatch, settings: Ints) -> None:
        self._write(self._runs(batch, settings))

    def _runs(self, batch: StepBatch, settings: Ints) -> list[list[Ints]]:
        """The sections of words for every row, and then those for the selected rows, if any."""
        settings = self._sampler.padded(settings, self._logit_rows).ravel()
        if not self._selects:
            return [self._sections(batch.all, self._rows, settings, selected=False)]
        indices = batch.logits_indices
        if indices is None:
            indices = np.arange(len(batch.all.rows.tokens), dtype=np.int32)
        indices = _padded(indices, self._logit_rows, 0)
        return [
            self._sections(batch.all, self._rows, indices, selected=False),
            self._sections(batch.logits, self._logit_rows, settings, selected=True),
        ]

    def _sections(self, planned: PlannedRows, size: int, extra: Ints, selected: bool) -> list[Ints]:
        rows = planned.rows
        return [
            _padded(rows.tokens, size, 0),
            _padded(rows.positions, size, 0),
            _padded(rows.slots, size, self._cache.scratch_slot),
            extra,
            *self._cache.words(rows, planned.plans, size, selected),
        ]

    def _write(self, runs: list[list[Ints]]) -> None:
        for words, starts, sections in zip(self.memory, self._starts, runs, strict=False):
            staged = np.zeros(starts[-1] + len(sections[-1]), np.int32)
            for start, section in zip(starts, sections, strict=True):
                staged[start : start + len(section)] = section
            overwrite(words, [staged])


def _padded(values: Ints, size: int, padding: int) -> Ints:
    if len(values) == size:
        return values
    padded = np.full(size, padding, np.int32)
    padded[: len(values)] = values
    return padded
