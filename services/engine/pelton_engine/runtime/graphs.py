"""Decode steps, recorded once per size and then replayed on rewritten inputs."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.runtime.rows import Rows
from pelton_engine.runtime.transfer import overwrite, upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import SAMPLING_ROW, Batch, Ints


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Tensor


class Graphs:
    """`step(tokens, batch, settings)` runs the model and samples every row.

    Rows that pad a step to a recorded size use a slot and a page that no request owns.
    """

    def __init__(
        self,
        ops: Ops,
        step: Callable[[Tensor, Batch, Tensor], None],
        sizes: list[int],
        block_tables: Tensor,
        scratch_slot: int,
        scratch_page: int,
    ) -> None:
        self._ops = ops
        self._sizes = sizes
        self._padding_row = np.array([[0], [0], [scratch_slot], [scratch_page * PAGE_TOKENS]])
        self._padding_settings = np.zeros(1, SAMPLING_ROW)
        self._padding_settings["slot"] = scratch_slot
        self._graphs: dict[int, _Graph] = {}
        for size in reversed(sizes):  # the largest first, so that the others reuse its memory
            arrays = [*self._padding(size), *(ops.plan_recorded_attention(None) or ())]
            columns, settings, *work = upload(arrays, block_tables.device)
            tokens, positions, slots, cache_rows = columns
            batch = Batch(positions, slots, cache_rows, block_tables, tuple(work))
            inputs = columns.as_strided((sum(array.size for array in arrays),), (1,))
            self._graphs[size] = _Graph(ops.record(partial(step, tokens, batch, settings)), inputs)

    def replay(self, rows: Rows, settings: Ints) -> bool:
        """Run the step if a recording fits it."""
        count = len(rows.tokens)
        index = bisect_left(self._sizes, count)
        if index == len(self._sizes):
            return False
        work = self._ops.plan_recorded_attention(rows.spans)
        if work is None:
            return False
        columns, padded_settings = self._padding(self._sizes[index])
        columns[:, :count] = rows.columns()
        padded_settings[:count] = settings
        graph = self._graphs[self._sizes[index]]
        overwrite(graph.inputs, [columns, padded_settings, *work])
        graph.replay()
        return True

    def _padding(self, size: int) -> tuple[Ints, Ints]:
        columns = self._padding_row.astype(np.int32).repeat(size, axis=1)
        return columns, self._padding_settings.repeat(size).view(np.int32).reshape(size, -1)


def graph_sizes(ops: Ops, slots: int) -> list[int]:
    """The sizes that cover a step of one token per slot."""
    return list(ops.graph_sizes[: bisect_left(ops.graph_sizes, slots) + 1])
