"""Divides a step's attention between the decode and the prompt kernel."""

import numpy as np

from pelton_kernels.types import Ints, Spans, count_up

# These four mirror the kernels' constants.
STRANDS = 4
SEGMENT_KEYS = 2048
DECODE_ITEM_WORDS = 6
PROMPT_ITEM_WORDS = 5

MAX_DECODE_SPAN = 8  # longer spans suit the prompt kernel
MAX_DECODE_ITEMS = 2048  # bounds the workspace; past it the prompt kernel takes the rows


def decode_work(spans: Spans, longest: int) -> Ints | None:
    """A count, then a `DecodeItem` per row and segment of spans up to `longest`, or None."""
    slots, starts, lengths = spans
    first_rows = lengths.cumsum(dtype=np.int32) - lengths
    counts = lengths * (lengths <= longest)
    rows, positions = count_up(first_rows, counts), count_up(starts, counts)
    segments = positions // SEGMENT_KEYS + 1
    total = int(segments.sum())
    if total > MAX_DECODE_ITEMS:
        return None
    first_items = segments.cumsum(dtype=np.int32) - segments
    slots, starts = slots.repeat(counts), starts.repeat(counts)
    per_row = np.array([rows, slots, positions, first_items, first_items, starts])
    items = per_row.repeat(segments, axis=1).T
    items[:, 3] = np.arange(total) - items[:, 3]
    # The longest go first, so that short ones fill in at the end.
    return _counted(items[(items[:, 3] * SEGMENT_KEYS - items[:, 2]).argsort()])


def prompt_work(spans: Spans, shortest: int, group: int, item_pairs: int) -> Ints:
    """A count, then a `PromptItem` per block of spans of `shortest` or more, heaviest first."""
    slots, starts, lengths = spans
    blocks = (-(-lengths * group // item_pairs) * (lengths >= shortest)).astype(np.int32)
    first_rows = lengths.cumsum(dtype=np.int32) - lengths
    first_pairs = count_up(np.zeros_like(blocks), blocks) * item_pairs
    per_span = np.array([first_rows, slots, starts, lengths]).repeat(blocks, axis=1)
    items = np.vstack([per_span, first_pairs]).T
    return _counted(items[(-items[:, 2] * group - first_pairs).argsort()])


def no_work(item_words: int, room: int = 0) -> Ints:
    return np.zeros((1 + room, item_words), np.int32)


def _counted(items: Ints) -> Ints:
    work = np.empty((1 + len(items), items.shape[1]), np.int32)
    work[0], work[1:] = len(items), items
    return work
