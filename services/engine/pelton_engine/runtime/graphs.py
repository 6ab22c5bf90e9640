"""Steps that are recorded once per size, and then replayed on rewritten inputs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.runtime.rows import Rows
from pelton_engine.runtime.transfer import overwrite, upload
from pelton_kernels.ops import Ops
from pelton_kernels.types import SAMPLING_ROW, Batch, Ints

Step = Callable[[Tensor, Batch, Tensor], None]


class Scratch(NamedTuple):
    """Rows that pad a step to a recorded size use a slot and a page that no request owns."""

    block_tables: Tensor
    slot: int
    page: int

    def columns(self, size: int, rows: Rows | None = None) -> Ints:
        padding = np.array([[0], [0], [self.slot], [self.page * PAGE_TOKENS]], np.int32)
        columns = padding.repeat(size, axis=1)
        if rows is not None:
            columns[:, : len(rows.tokens)] = rows.columns()
        return columns

    def inputs(
        self, size: int, extra: Ints, work: Sequence[Ints]
    ) -> tuple[Tensor, Tensor, Batch, Tensor]:
        """One run of words, and a step's arguments that lie in it: columns, `extra`, `work`."""
        arrays = [self.columns(size), extra, *work]
        columns, device_extra, *device_work = upload(arrays, self.block_tables.device)
        tokens, positions, slots, cache_rows = columns
        batch = Batch(positions, slots, cache_rows, self.block_tables, tuple(device_work))
        words = columns.as_strided((sum(array.size for array in arrays),), (1,))
        return words, tokens, batch, device_extra


class SamplingGraphs:
    """`step(tokens, batch, settings)` samples every row."""

    def __init__(self, ops: Ops, step: Step, sizes: list[int], scratch: Scratch) -> None:
        self._ops, self._sizes, self._scratch = ops, sizes, scratch
        self._padding_settings = np.zeros(1, SAMPLING_ROW)
        self._padding_settings["slot"] = scratch.slot
        self._graphs: dict[int, tuple[Callable[[], None], Tensor]] = {}
        for size in reversed(sizes):
            work = ops.plan_recorded_attention(None) or ()
            words, tokens, batch, settings = scratch.inputs(size, self._settings(size), work)
            self._graphs[size] = ops.record(partial(step, tokens, batch, settings)), words

    def replay(self, rows: Rows, settings: Ints) -> bool:
        """Run the step if a recording fits it."""
        size = _fitting(self._sizes, rows)
        if size is None or (work := self._ops.plan_recorded_attention(rows.spans)) is None:
            return False
        padded_settings = self._settings(size)
        padded_settings[: len(settings)] = settings
        replay, words = self._graphs[size]
        overwrite(words, [self._scratch.columns(size, rows), padded_settings, *work])
        replay()
        return True

    def _settings(self, size: int) -> Ints:
        return self._padding_settings.repeat(size).view(np.int32).reshape(size, -1)


class PromptGraphs:
    """`step(tokens, batch, wanted)` writes every row's KV, and keeps the rows at those indices.

    Launched op by op, a step of under 2,000 tokens would take the host longer than the device, and
    cuBLASLt would spend milliseconds on every row count that it had not seen.
    """

    def __init__(
        self, ops: Ops, step: Step, sizes: list[int], scratch: Scratch, most_wanted: int
    ) -> None:
        self._ops, self._sizes, self._scratch, self._most_wanted = ops, sizes, scratch, most_wanted
        self._graphs: dict[int, tuple[Callable[[], None], Tensor, Batch]] = {}
        for size in reversed(sizes):
            blank = np.zeros(min(size, most_wanted), np.int32), ops.blank_attention_work(size)
            words, tokens, batch, wanted = scratch.inputs(size, *blank)
            self._graphs[size] = ops.record(partial(step, tokens, batch, wanted)), words, batch

    def replay(self, rows: Rows, wanted: Ints) -> bool:
        """Run the step if a recording fits it."""
        size = _fitting(self._sizes, rows)
        if size is None or len(wanted) > self._most_wanted:
            return False
        replay, words, batch = self._graphs[size]
        overwrite(words, [self._scratch.columns(size, rows), wanted])
        work = self._ops.plan_attention(rows.spans)
        for tensor, array in zip(batch.attention_work, work, strict=True):
            overwrite(tensor.view(-1), [array])
        replay()
        return True


def covering(sizes: Sequence[int], rows: int) -> list[int]:
    """The sizes that a step of up to this many rows can need."""
    return list(sizes[: bisect_left(sizes, rows) + 1])


def _fitting(sizes: list[int], rows: Rows) -> int | None:
    index = bisect_left(sizes, len(rows.tokens))
    return sizes[index] if index < len(sizes) else None
