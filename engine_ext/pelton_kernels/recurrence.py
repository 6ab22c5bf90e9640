"""What every kind of recurrence keeps, and a step's work for it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pelton_kernels.types import PAGE_TOKENS, Ints, Spans

RECENT_ROWS = 32  # the most by which a state lags: a page less one, and a span with its draft
SPAN_WORDS = 8


class StateSizes(Protocol):
    @property
    def matrices(self) -> tuple[int, int, int]:
        """Their count, rows and columns."""

    @property
    def channels(self) -> int:
        """Of the convolution."""

    @property
    def taps(self) -> int: ...

    def update(self, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        """The width and dtype of what applies a position again, for activations of this dtype."""


class States(NamedTuple):
    """One layer's memory. Only the back end that wrote a matrix knows the order of its values."""

    matrices: Tensor  # [states, heads, rows, columns] float32
    history: Tensor  # [states, taps - 1, channels] the convolution's inputs before each state
    recent_inputs: Tensor  # [slots, RECENT_ROWS, channels] by position, modulo RECENT_ROWS
    recent_updates: Tensor  # [slots, RECENT_ROWS, update width] likewise

    @staticmethod
    def layout(
        sizes: StateSizes, states: int, slots: int, dtype: torch.dtype
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each field."""
        update_width, update_dtype = sizes.update(dtype)
        return [
            ((states, *sizes.matrices), torch.float32),
            ((states, sizes.taps - 1, sizes.channels), dtype),
            ((slots, RECENT_ROWS, sizes.channels), dtype),
            ((slots, RECENT_ROWS, update_width), update_dtype),
        ]


class StateWork(NamedTuple):
    """Int32, on the device.

    A span is its first row, length, start, base, slot, source, and the range of its saves. It goes
    on from the state `source`, or from zeros if that is negative, which stands at position `base`.
    Positions from there to `start` are among its slot's recent ones. A save writes the state as it
    stands before a position, a multiple of PAGE_TOKENS; only the last may write the source.
    """

    spans: Tensor  # [any, SPAN_WORDS]; the first of length 0 ends them
    saves: Tensor  # [any, 2] a position and a state, in order of position
    row_spans: Tensor  # [rows] negative for a row that only pads the step

    @staticmethod
    def of(words: Tensor, rows: int, slots: int) -> "StateWork":
        """Views of `work_words` for the same rows and slots."""
        spans, saves, row_spans = words.split_with_sizes(_room(rows, slots))
        return StateWork(spans.view(-1, SPAN_WORDS), saves.view(-1, 2), row_spans)


def save_room(rows: int, spans: int) -> int:
    """A span saves at each page boundary that it passes, at most, and once more."""
    return 2 * spans + rows // PAGE_TOKENS


def work_words(
    spans: Spans,
    bases: Sequence[int],
    sources: Sequence[int],
    saves: Sequence[tuple[int, int, int]],
    rows: int,
    slots: int,
) -> Ints:
    """For a step that is padded to `rows`. A save is a span's index, a position and a state."""
    span_words, save_words, _ = _room(rows, slots)
    words, count = np.zeros(span_words + save_words + rows, np.int32), len(spans.slots)
    indices, saved = np.arange(count), np.array(saves, np.int32).reshape(-1, 3)
    words[:span_words].reshape(-1, SPAN_WORDS)[:count].T[:] = (
        spans.lengths.cumsum() - spans.lengths,
        spans.lengths,
        spans.starts,
        bases,
        spans.slots,
        sources,
        saved[:, 0].searchsorted(indices),
        saved[:, 0].searchsorted(indices, "right"),
    )
    words[span_words : span_words + save_words].reshape(-1, 2)[: len(saved)] = saved[:, 1:]
    row_spans, live = words[-rows:], indices.repeat(spans.lengths)
    row_spans[:] = -1
    row_spans[: len(live)] = live
    return words


def _room(rows: int, slots: int) -> list[int]:
    spans = min(rows, slots)
    return [SPAN_WORDS * spans, 2 * save_room(rows, spans), rows]
