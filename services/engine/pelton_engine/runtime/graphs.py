"""Steps that are recorded once per shape, and then replayed on rewritten inputs."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.model.step import Wanted
from pelton_engine.runtime.batch import Rows
from pelton_engine.runtime.cache.store import Store, bind_all
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.transfer import overwrite, upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import SAMPLING_ROW, AttentionPlan, Batch, Ints, StepShape


class Scratch(NamedTuple):
    """Rows that pad a step to a recorded size use a slot and a page that no request owns."""

    block_tables: Tensor
    slot: int
    page: int
    stores: Sequence[Store]  # each pads its own inputs


class _Inputs:
    """One run of words on the device: some rows, an array that goes with them, and their work."""

    def __init__(self, ops: Ops, shape: StepShape, extra: Ints, scratch: Scratch) -> None:
        """If `shape` narrows, these are the rows that it narrows to."""
        (size, kernels, narrowed), self._stores = shape, scratch.stores
        self._sized = size, narrowed
        padding = [[0], [0], [scratch.slot], [scratch.page * PAGE_TOKENS]]
        self._padding = np.array(padding, np.int32).repeat(size, axis=1)
        self._padding_extra = extra
        idle = [store.words(None, *self._sized) for store in self._stores]
        arrays = [self._padding, extra, *idle, np.zeros(ops.attention_room(size), np.int32)]
        columns, self.extra, *words, work = upload(arrays, scratch.block_tables.device)
        self.tokens, positions, slots, cache_rows = columns
        self.batch = Batch(
            positions, slots, cache_rows, scratch.block_tables, work, kernels, scratch.slot
        )
        self.groups = bind_all(self._stores, words, self.batch)
        self._words = columns.as_strided((sum(array.size for array in arrays),), (1,))

    def write(self, rows: Rows, extra: Ints, plan: AttentionPlan) -> None:
        columns, padded_extra = self._padding.copy(), self._padding_extra.copy()
        columns[:, : len(rows.tokens)] = rows.columns()
        padded_extra[: len(extra)] = extra
        words = [store.words(rows, *self._sized) for store in self._stores]
        overwrite(self._words, [columns, padded_extra, *words, plan.words])


class _Graph:
    def __init__(self, forward: Forward, shape: StepShape, scratch: Scratch) -> None:
        ops, sampled = forward.ops, min(shape.rows, len(forward.chosen))
        padding = np.zeros(sampled, SAMPLING_ROW)
        padding["slot"] = scratch.slot
        settings = padding.view(np.int32).reshape(sampled, -1)
        self.shape = shape
        self.sampled = self.all = _Inputs(ops, shape._replace(rows=sampled), settings, scratch)
        wanted = None
        if shape.narrows:
            indices = np.zeros(sampled, np.int32)
            self.all = _Inputs(ops, shape._replace(narrows=False), indices, scratch)
            wanted = Wanted(self.all.extra, self.sampled.batch, self.sampled.groups)
        inputs = (self.all.tokens, self.all.batch, self.all.groups, wanted)
        device_settings = self.sampled.extra
        self.replay = ops.capture(lambda: forward.sample(forward.decode(*inputs), device_settings))


class Graphs:
    def __init__(self, forward: Forward, shapes: Sequence[StepShape], scratch: Scratch) -> None:
        self._ops = forward.ops
        # The largest goes first, so that the others reuse its memory.
        graphs = [_Graph(forward, shape, scratch) for shape in sorted(shapes, reverse=True)]
        # Those that do least come first.
        graphs.sort(key=lambda each: (each.shape.narrows, each.shape.kernels, each.shape.rows))
        self._graphs = graphs
        self._fitting: dict[StepShape, _Graph | None] = {}

    def replay(self, rows: Rows, indices: Ints | None, sampled: Rows, settings: Ints) -> bool:
        """Runs the step if a graph fits it. `sampled` are its rows at `indices`, or all."""
        plan = sampled_plan = self._ops.plan_attention(rows.spans, rows.prefixes)
        if indices is not None:
            sampled_plan = self._ops.plan_attention(sampled.spans, rows.prefixes)
        needs = StepShape(
            len(rows.tokens), plan.kernels | sampled_plan.kernels, indices is not None
        )
        if needs not in self._fitting:
            self._fitting[needs] = next((r for r in self._graphs if _fits(r.shape, needs)), None)
        if (graph := self._fitting[needs]) is None:
            return False
        graph.sampled.write(sampled, settings, sampled_plan)
        if graph.shape.narrows:
            every_row = np.arange(needs.rows, dtype=np.int32)
            graph.all.write(rows, every_row if indices is None else indices, plan)
        graph.replay(needs.rows)
        return True


def covering(shapes: Sequence[StepShape], sampled_rows: int, step_tokens: int) -> list[StepShape]:
    """The shapes that steps within these limits can need."""
    kind, needed = itemgetter(1, 2), []
    for (_, narrows), alike in groupby(sorted(shapes, key=kind), key=kind):
        ladder, most = sorted(alike), step_tokens if narrows else sampled_rows
        needed += ladder[: bisect_left([shape.rows for shape in ladder], most) + 1]
    return needed


def _fits(shape: StepShape, needs: StepShape) -> bool:
    has_kernels = shape.kernels & needs.kernels == needs.kernels
    return shape.rows >= needs.rows and has_kernels and shape.narrows >= needs.narrows
