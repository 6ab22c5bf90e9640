"""Divides a step's attention between the kernels. `AttentionWork` in launchers.h is the layout."""

import numpy as np

from pelton_kernels.types import AttentionPlan, Flags, Ints, Spans, count_up

DECODE, PROMPT = 1, 2  # the kernels

# These mirror the kernels' constants.
STRANDS = 4
SEGMENT_KEYS = 2048
HEADER_WORDS = 3
DECODE_ITEM_WORDS = 6
PROMPT_ITEM_WORDS = 5

MAX_DECODE_SPAN = 8  # longer spans suit the prompt kernel
MAX_DECODE_ITEMS = 2048  # bounds the workspace; past it the prompt kernel takes the rows


class AttentionPlanner:
    def __init__(self, group: int, item_pairs: int) -> None:
        """A prompt item has up to `item_pairs` pairs of a token and one of `group` query heads."""
        self._group = group
        self._item_pairs = item_pairs

    def plan_attention(self, spans: Spans) -> AttentionPlan:
        decodes = spans.lengths <= MAX_DECODE_SPAN
        decode = _decode_items(spans, decodes)
        if len(decode) > MAX_DECODE_ITEMS:
            decode, decodes = decode[:0], np.zeros_like(decodes)
        prompt = decode[:0] if decodes.all() else self._prompt_items(spans, ~decodes)
        header = [len(decode), len(prompt), HEADER_WORDS + decode.size]
        words = np.concatenate([header, decode, prompt], axis=None, dtype=np.int32)
        return AttentionPlan(words, DECODE * bool(len(decode)) | PROMPT * bool(len(prompt)))

    def attention_room(self, rows: int) -> int:
        # An item has the pairs of at least one row, so there are no more of them than rows.
        return HEADER_WORDS + MAX_DECODE_ITEMS * DECODE_ITEM_WORDS + rows * PROMPT_ITEM_WORDS

    def _prompt_items(self, spans: Spans, taken: Flags) -> Ints:
        """A `PromptItem` per block of the spans that are taken, heaviest first."""
        slots, starts, lengths = spans
        blocks = (-(-lengths * self._group // self._item_pairs) * taken).astype(np.int32)
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        first_pairs = count_up(np.zeros_like(blocks), blocks) * self._item_pairs
        per_span = np.array([first_rows, slots, starts, lengths]).repeat(blocks, axis=1)
        items: Ints = np.vstack([per_span, first_pairs]).T
        return items[(-items[:, 2] * self._group - first_pairs).argsort()]


def _decode_items(spans: Spans, taken: Flags) -> Ints:
    """A `DecodeItem` per row and segment of the spans that are taken."""
    slots, starts, lengths = spans
    first_rows = lengths.cumsum(dtype=np.int32) - lengths
    counts = lengths * taken
    rows, positions = count_up(first_rows, counts), count_up(starts, counts)
    segments = positions // SEGMENT_KEYS + 1
    first_items = segments.cumsum(dtype=np.int32) - segments
    slots, starts = slots.repeat(counts), starts.repeat(counts)
    per_row = np.array([rows, slots, positions, first_items, first_items, starts])
    items: Ints = per_row.repeat(segments, axis=1).T
    items[:, 3] = np.arange(len(items)) - items[:, 3]
    # The longest go first, so that short ones fill in at the end.
    return items[(items[:, 3] * SEGMENT_KEYS - items[:, 2]).argsort()]
