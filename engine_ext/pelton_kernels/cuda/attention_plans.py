"""Divides a step's attention between the kernels. `AttentionWork` in launchers.h is the layout."""

from typing import NamedTuple

import numpy as np

from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.types import AttentionPlan, Flags, Ints, Prefixes, Spans, count_up

DECODE, PREFILL, CASCADE = 1, 2, 4  # the kernels

# These mirror the kernels' constants.
TILE_KEYS = 64
SUBSPLITS = 4
SPLIT_TILES = 32
WIDEST_SLICE = 128
GROUP_PAIRS = 64
HEADER_WORDS = 6
DECODE_ITEM_WORDS = 7
PREFILL_ITEM_WORDS = 5
CASCADE_ITEM_WORDS = 7
SHARER_WORDS = 3

MAX_DECODE_SPAN = 8  # longer spans suit the prefill kernel
MAX_PARTIALS = 2048  # a row's splits, over all rows; past it the prefill kernel takes them
_SPLIT_KEYS = SPLIT_TILES * TILE_KEYS
_UNIT_START_TILES = 3  # what starting on a unit costs
_NOTHING = np.zeros((0, 0), np.int32)


class ItemLimits(NamedTuple):
    prefill_pairs: int
    cascade_pairs: int
    cascade_items_at_once: int


class _DecodeRows(NamedTuple):
    """An entry for each row that the decode kernel takes."""

    rows: Ints
    slots: Ints
    positions: Ints
    span_starts: Ints
    first_splits: Ints | int
    splits: Ints  # from those on
    first_partials: Ints


class AttentionPlanner:
    def __init__(
        self, group: int, limits: ItemLimits, least_saving: int, window: int | None = None
    ) -> None:
        """An item has pairs of a token and one of `group` query heads.

        Prefixes are read together if that saves reading `least_saving` tiles, but not within a
        window, which soon leaves them behind.
        """
        self._group = group
        self._prefill_pairs, self._cascade_pairs, self._items_at_once = limits
        self.least_saving = least_saving
        self._window = window

    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        decodes = spans.lengths <= MAX_DECODE_SPAN
        rows = _decode_rows(spans, decodes, self._window)
        if rows.splits.sum() > MAX_PARTIALS:
            decodes = np.zeros_like(decodes)
            rows = _decode_rows(spans, decodes, self._window)
        groups = shared_tiles = np.zeros_like(rows.slots)
        prefix = sharers = _NOTHING
        if prefixes and len(rows.slots) and not self._window:
            groups, tiles = prefixes.groups[rows.slots], prefixes.keys[rows.slots] // TILE_KEYS
            sizes = np.bincount(groups)[groups]
            if (tiles - tiles / sizes).sum() > self.least_saving:
                shared_tiles = tiles * (sizes > 1)
                prefix, sharers = self._cascade_items(rows, groups, shared_tiles)
        decode = _decode_items(rows, groups, shared_tiles)
        prompt = _NOTHING if decodes.all() else self._prefill_items(spans, ~decodes)

        prefill_at = HEADER_WORDS + decode.size
        cascade_at = prefill_at + prompt.size
        header = [
            len(decode),
            len(prompt),
            prefill_at,
            len(prefix),
            cascade_at,
            cascade_at + prefix.size,
        ]
        words = np.concatenate([header, decode, prompt, prefix, sharers], axis=None, dtype=np.int32)
        work = ((DECODE, decode), (PREFILL, prompt), (CASCADE, prefix))
        return AttentionPlan(words, sum(kernel for kernel, items in work if len(items)))

    def attention_room(self, rows: int) -> int:
        # An item has the pairs of at least one row. Prefix items are split only while few.
        cascade_items = MAX_PARTIALS + SUBSPLITS * self._items_at_once
        room = HEADER_WORDS + MAX_PARTIALS * DECODE_ITEM_WORDS + cascade_items * CASCADE_ITEM_WORDS
        return room + rows * (PREFILL_ITEM_WORDS + SHARER_WORDS)

    def _prefill_items(self, spans: Spans, taken: Flags) -> Ints:
        """A `PrefillItem` per block of the spans that are taken, heaviest first."""
        slots, starts, lengths = spans
        blocks = ceil_div(lengths * self._group, self._prefill_pairs) * taken
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        first_pairs = count_up(np.zeros_like(blocks), blocks) * self._prefill_pairs
        per_span = np.array([first_rows, slots, starts, lengths]).repeat(blocks, axis=1)
        items: Ints = np.vstack([per_span, first_pairs]).T
        return items[(-items[:, 2] * self._group - first_pairs).argsort()]

    def _cascade_items(self, rows: _DecodeRows, groups: Ints, tiles: Ints) -> tuple[Ints, Ints]:
        """The `CascadeItem`s, heaviest first, and the `Sharer`s that they point into."""
        sharing = np.flatnonzero(tiles)
        sharing = sharing[groups[sharing].argsort(kind="stable")]
        sharers = np.array([rows.rows, rows.first_partials, rows.splits]).T[sharing]
        _, firsts, sizes = np.unique(groups[sharing], return_index=True, return_counts=True)
        slots, tiles = rows.slots[sharing[firsts]], tiles[sharing[firsts]]

        pairs = sizes.astype(np.int32) * self._group
        blocks, splits = ceil_div(pairs, self._cascade_pairs), ceil_div(tiles, SPLIT_TILES)
        block_pairs = ceil_div(pairs, blocks * GROUP_PAIRS) * GROUP_PAIRS
        parts = self._items_per_split(int((blocks * splits).sum()), min(tiles.max(), SPLIT_TILES))
        counts, subsplits = blocks * splits * parts, SUBSPLITS // parts
        per_prefix = np.array([firsts, slots, pairs, blocks, block_pairs, tiles], np.int32)
        first, slot, pairs, blocks, block_pairs, tiles = per_prefix.repeat(counts, axis=1)
        part, block = np.divmod(count_up(np.zeros_like(counts), counts), blocks)
        split, subsplit = part // parts * SPLIT_TILES, part % parts * subsplits
        stop = split + np.where(subsplit + subsplits < SUBSPLITS, subsplit + subsplits, SPLIT_TILES)
        first_pair = block * block_pairs
        end_pair = np.minimum(pairs, first_pair + block_pairs)
        items = np.array([first, slot, first_pair, end_pair, split + subsplit, stop, tiles]).T
        order = np.maximum(split - tiles, -SPLIT_TILES).argsort(kind="stable")
        return items[order[(split + subsplit < tiles)[order]]], sharers

    def _items_per_split(self, items: int, tiles: int) -> int:
        """Into how many items to cut each split, so that the last is done soonest."""

        def duration(parts: int) -> float:
            rounds = ceil_div(items * parts, self._items_at_once)
            return rounds * (tiles / parts + _UNIT_START_TILES)

        return min(1, 2, SUBSPLITS, key=duration) if items <= self._items_at_once else 1


def _decode_rows(spans: Spans, taken: Flags, window: int | None) -> _DecodeRows:
    slots, starts, lengths = spans
    counts = lengths * taken
    rows = count_up(lengths.cumsum(dtype=np.int32) - lengths, counts)
    positions = count_up(starts, counts)
    firsts = np.maximum(positions + 1 - window, 0) // _SPLIT_KEYS if window else 0
    splits = positions // _SPLIT_KEYS + (1 - firsts)
    first_partials = splits.cumsum(dtype=np.int32) - splits
    return _DecodeRows(
        rows,
        slots.repeat(counts),
        positions,
        starts.repeat(counts),
        firsts,
        splits,
        first_partials,
    )


def _decode_items(rows: _DecodeRows, groups: Ints, shared_tiles: Ints) -> Ints:
    """A `DecodeItem` per row and split that is in sight, and not all shared."""
    first_splits = shared_tiles // SPLIT_TILES
    counts = rows.splits - first_splits
    place = (rows.rows, rows.slots, rows.positions, first_splits, rows.first_partials)
    items: Ints = np.array([*place, rows.span_starts, shared_tiles]).repeat(counts, axis=1).T
    items[:, 3] = count_up(first_splits + rows.first_splits, counts)
    # The longest go first, so that short ones fill in at the end. Those of a group go side by side,
    # and so find in L2 the pages that they share past its last whole tile.
    first_tiles = np.maximum(items[:, 3] * SPLIT_TILES, items[:, 6])
    order = np.lexsort((groups.repeat(counts), first_tiles - items[:, 2] // TILE_KEYS))
    return items.take(order, axis=0)
