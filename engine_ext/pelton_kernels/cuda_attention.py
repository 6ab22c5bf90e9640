"""Divides a step's attention between the decode and the prompt kernel."""

import numpy as np

from pelton_kernels.types import Ints, Spans, count_up

# These three mirror the kernels' constants.
STRANDS = 4
SEGMENT_KEYS = 2048
ITEM_WORDS = 6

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
    work = np.empty((1 + total, ITEM_WORDS), np.int32)
    work[0] = total
    # The longest go first, so that short ones fill in at the end.
    work[1:] = items[(items[:, 3] * SEGMENT_KEYS - items[:, 2]).argsort()]
    return work


def prompt_work(spans: Spans, shortest: int, group: int, item_pairs: int) -> Ints:
    """A `PromptItem` per block of each span of at least `shortest` tokens, heaviest first."""
    slots, starts, lengths = spans
    blocks = (-(-lengths * group // item_pairs) * (lengths >= shortest)).astype(np.int32)
    first_rows = lengths.cumsum(dtype=np.int32) - lengths
    first_pairs = count_up(np.zeros_like(blocks), blocks) * item_pairs
    per_span = np.array([first_rows, slots, starts, lengths]).repeat(blocks, axis=1)
    items = np.vstack([per_span, first_pairs]).T
    work: Ints = items[(-items[:, 2] * group - first_pairs).argsort()]
    return work
