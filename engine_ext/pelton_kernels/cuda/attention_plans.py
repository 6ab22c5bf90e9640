"""Divides a step's attention between the kernels. `AttentionWork` in launchers.h is the layout."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pelton_kernels.cuda.attention_routes import (
    SPLIT_TILES,
    TILE_KEYS,
    KernelLimits,
    choose_routes,
    overflowing_rows,
)
from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.types import (
    AttentionPlan,
    DraftRows,
    Flags,
    Ints,
    MovablePlan,
    Prefixes,
    Spans,
    count_up,
)

DECODE, PREFILL, CASCADE = 1, 2, 4  # the kernels
WAVES = 8  # they are launched more than once, which no graph does
DEEP = 16  # a few decoding rows have many splits, and want a block for each
MOST_DEEP_ROWS = 32  # more have blocks enough
SPARE_DECODE_ITEMS = 16  # other launches have blocks for this many splits beyond one a row

# These mirror the kernels' constants.
SUBSPLITS = 4
WIDEST_SLICE = 128
GROUP_PAIRS = 64
HEADER_WORDS = 6
DECODE_ITEM_WORDS = 7
PREFILL_ITEM_WORDS = 6
CASCADE_ITEM_WORDS = 7
SHARER_WORDS = 3
_POSITION_WORD = 2  # of a decode item
_KEY_WORDS = (2, 4)  # of a prefill item: its start and its common key

_SPLIT_KEYS = SPLIT_TILES * TILE_KEYS
_UNIT_START_TILES = 3  # what starting on a unit costs
_NOTHING = np.zeros((0, 0), np.int32)


class _DecodeRows(NamedTuple):
    """An entry for each row that the decode kernel takes."""

    rows: Ints
    slots: Ints
    positions: Ints
    span_starts: Ints
    first_splits: Ints
    splits: Ints  # from those on
    groups: Ints
    shared_tiles: Ints  # that its group reads together

    @property
    def first_partials(self) -> Ints:
        firsts: Ints = self.splits.cumsum(dtype=np.int32) - self.splits
        return firsts


class _Runs(NamedTuple):
    """Consecutive rows of a span, that the prefill kernel takes."""

    first_rows: Ints
    slots: Ints
    starts: Ints
    lengths: Ints
    common_keys: Ints  # an image's last, which all of its rows see; 0 for text


class _Route(NamedTuple):
    key: tuple[bytes, bytes]
    starts: Ints
    counts: Ints
    cascades: Flags


class AttentionPlanner:
    def __init__(
        self, group: int, limits: KernelLimits, least_saving: int, window: int | None = None
    ) -> None:
        """There are `group` query heads for each KV head.

        Keys are read together if that saves reading `least_saving` tiles, but not within a
        window, which soon leaves a prefix behind.
        """
        self._group = group
        self._limits = limits
        self.least_saving = least_saving
        self._window = window
        self._last_route: _Route | None = None

    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        groups, tiles = self._shared_tiles(spans, prefixes)
        prefill, counts = _NOTHING, spans.lengths
        if counts.max(initial=0) > 1:
            counts, cascades = self._route(spans, tiles)
            if (taken := spans.lengths - counts).any():
                first_rows = spans.lengths.cumsum(dtype=np.int32) - spans.lengths
                runs = _Runs(first_rows, spans.slots, spans.starts, taken, np.zeros_like(taken))
                prefill = self._prefill_items(runs)
            if not counts.any():
                return _pack(_NOTHING, prefill, _NOTHING, _NOTHING)
            groups = np.where(cascades, groups.max() + 1 + spans.slots, groups)
            tiles = np.where(cascades, spans.starts // TILE_KEYS, tiles)
        return self._plan(_decode_rows(spans, counts, groups, tiles, self._window), prefill)

    def plan_mutual(
        self, spans: Spans, last_keys: Ints, prefixes: Prefixes | None = None
    ) -> AttentionPlan:
        """Only the prefill kernel lets a row see ahead. It takes all but the decoding rows."""
        slots, starts, lengths = spans
        positions, row_slots = count_up(starts, lengths), slots.repeat(lengths)
        common_keys = last_keys * (last_keys > positions)
        first_rows = lengths.cumsum(dtype=np.int32) - lengths
        decodes = (lengths == 1) & (common_keys[first_rows] == 0)
        cuts = np.union1d(first_rows, np.flatnonzero(np.diff(common_keys)) + 1).astype(np.int32)
        taken = np.diff(cuts, append=np.int32(len(positions))) * ~decodes.repeat(lengths)[cuts]
        runs = _Runs(cuts, row_slots[cuts], positions[cuts], taken, common_keys[cuts])
        prefill = self._prefill_items(runs)
        if not decodes.any():
            return _pack(_NOTHING, prefill, _NOTHING, _NOTHING)
        groups, tiles = self._shared_tiles(spans, prefixes)
        rows = _decode_rows(spans, decodes.astype(np.int32), groups, tiles, self._window)
        return self._plan(rows, prefill)

    def plan_drafts(self, rows: DraftRows, prefixes: Prefixes | None = None) -> MovablePlan:
        """A sequence's rows read its settled keys together, or its prefix with other sequences."""
        if blocks := self._plan_blocks(rows, prefixes):
            return blocks
        slots, last_keys, settled = rows
        groups, tiles = slots, settled // TILE_KEYS * (self._window is None)
        if prefixes and not self._window:
            prefix_tiles = prefixes.keys[slots] // TILE_KEYS
            joins = 2 * prefix_tiles > tiles
            groups = np.where(joins, prefixes.groups[slots], slots)
            tiles = np.where(joins, prefix_tiles, tiles)
        ones = np.ones_like(slots)
        decode = _decode_rows(Spans(slots, last_keys, ones), ones, groups, tiles, self._window)
        plan = self._plan(decode._replace(span_starts=settled), _NOTHING)

        # A row must keep its first and its last split.
        floors = last_keys // _SPLIT_KEYS * _SPLIT_KEYS
        if self._window:
            in_first_split = decode.first_splits * _SPLIT_KEYS + self._window - 1
            floors = np.maximum(floors, in_first_split * (decode.first_splits > 0))
        items = np.concatenate(
            [
                start + HEADER_WORDS + DECODE_ITEM_WORDS * np.arange(plan.words[start])
                for start in (0, *(start for start, _ in plan.waves))
            ],
            dtype=np.int32,
        )
        item_rows = plan.words[items]
        return MovablePlan(plan, items + _POSITION_WORD, item_rows, floors[item_rows])

    def attention_room(self, rows: int) -> int:
        partials = self._limits.partials
        if self._window:
            decode_items, cascade_items = min(partials, rows * (self._window // _SPLIT_KEYS + 2)), 0
        else:  # an item has the pairs of at least one row, and is cut up only while there are few
            decode_items = partials
            cascade_items = partials + SUBSPLITS * self._limits.cascade_items_at_once
        room = HEADER_WORDS + decode_items * DECODE_ITEM_WORDS + cascade_items * CASCADE_ITEM_WORDS
        return room + rows * (PREFILL_ITEM_WORDS + SHARER_WORDS)

    def _plan_blocks(self, rows: DraftRows, prefixes: Prefixes | None) -> MovablePlan | None:
        """If every sequence has several rows, and the prefill kernel is the quickest for all."""
        size = np.count_nonzero(rows.slots == rows.slots[0])
        if size == 1 or self._window:
            return None
        firsts = np.arange(0, len(rows.slots), size, dtype=np.int32)
        starts = rows.last_keys[firsts + size - 1] + 1 - size
        spans = Spans(rows.slots[firsts], starts.astype(np.int32), np.full_like(firsts, size))
        if self._route(spans, self._shared_tiles(spans, prefixes)[1])[0].any():
            return None
        items = self._prefill_items(_Runs(firsts, *spans, rows.last_keys[firsts]))
        words = HEADER_WORDS + np.arange(items.size, dtype=np.int32).reshape(items.shape)
        indices, item_rows = words[:, _KEY_WORDS].ravel(), items[:, 0].repeat(len(_KEY_WORDS))
        plan = _pack(_NOTHING, items, _NOTHING, _NOTHING)
        return MovablePlan(plan, indices, item_rows, np.zeros_like(indices))

    def _shared_tiles(self, spans: Spans, prefixes: Prefixes | None) -> tuple[Ints, Ints]:
        """Each span's group, and the tiles that it shares with the others in that."""
        if not prefixes or self._window:
            return spans.slots, np.zeros_like(spans.slots)
        groups, tiles = prefixes.groups[spans.slots], prefixes.keys[spans.slots] // TILE_KEYS
        return groups, tiles * (np.bincount(groups)[groups] > 1)

    def _route(self, spans: Spans, prefix_tiles: Ints) -> tuple[Ints, Flags]:
        """How many of each span's last rows are split, and whether they read their keys together.

        Steps with drafts are much alike, and the device waits for their plans. So the last
        answer serves until the spans have moved on.
        """
        key, last = (spans.lengths.tobytes(), prefix_tiles.tobytes()), self._last_route
        if last and last.key == key and np.abs(spans.starts - last.starts).max() < 2 * TILE_KEYS:
            return last.counts, last.cascades
        sizes = self._group, self._limits
        prefills, cascades = choose_routes(spans, prefix_tiles, *sizes, self._window)
        counts = spans.lengths * ~prefills
        if not self._window:
            overflowing = overflowing_rows(spans, prefills, *sizes)
            counts, cascades = counts + overflowing, cascades | (overflowing > 1)
        self._last_route = _Route(key, spans.starts, counts, cascades)
        return counts, cascades

    def _plan(self, rows: _DecodeRows, prefill: Ints) -> AttentionPlan:
        first, *later = self._waves(rows)
        plan = self._plan_wave(first, prefill)
        if not later:
            return plan
        plans = [plan, *(self._plan_wave(wave, _NOTHING) for wave in later)]
        starts = accumulate(len(each.words) for each in plans[:-1])
        waves = tuple(zip(starts, (each.kernels for each in plans[1:]), strict=True))
        return AttentionPlan(
            np.concatenate([each.words for each in plans]), plan.kernels | WAVES, waves
        )

    def _waves(self, rows: _DecodeRows) -> list[_DecodeRows]:
        """Rows whose splits overflow the workspace take it in turn, group by group."""
        total, partials = int(rows.splits.sum()), self._limits.partials
        if total <= partials:
            return [rows]
        order = rows.groups.argsort(kind="stable")
        ends = rows.splits[order].cumsum()
        waves = ceil_div(total, partials - int(rows.splits.max()))
        cuts = ends.searchsorted(np.arange(1, waves) * total / waves, "right")
        columns = np.array(rows)
        return [_DecodeRows(*columns[:, wave]) for wave in np.split(order, cuts)]

    def _plan_wave(self, rows: _DecodeRows, prefill: Ints) -> AttentionPlan:
        cascade = sharers = _NOTHING
        if rows.shared_tiles.any():
            sizes = np.bincount(rows.groups)[rows.groups]
            is_worth_it = (rows.shared_tiles * (1 - 1 / sizes)).sum() > self.least_saving
            rows = rows._replace(shared_tiles=rows.shared_tiles * (is_worth_it & (sizes > 1)))
            if is_worth_it:
                cascade, sharers = self._cascade_items(rows)
        items, count = _decode_items(rows), len(rows.rows)
        plan = _pack(items, prefill, cascade, sharers)
        is_deep = count <= MOST_DEEP_ROWS and len(items) > count + SPARE_DECODE_ITEMS
        if is_deep and plan.kernels == DECODE and not self._window:
            return plan._replace(kernels=DECODE | DEEP)
        return plan

    def _prefill_items(self, runs: _Runs) -> Ints:
        """A `PrefillItem` per block of each run, heaviest first."""
        blocks = ceil_div(runs.lengths * self._group, self._limits.prefill_pairs)
        first_pairs = count_up(np.zeros_like(blocks), blocks) * self._limits.prefill_pairs
        items: Ints = np.vstack([np.array(runs).repeat(blocks, axis=1), first_pairs]).T
        return items[(-items[:, 2] * self._group - first_pairs).argsort()]

    def _cascade_items(self, rows: _DecodeRows) -> tuple[Ints, Ints]:
        """The `CascadeItem`s, heaviest first, and the `Sharer`s that they point into."""
        groups, tiles = rows.groups, rows.shared_tiles
        sharing = np.flatnonzero(tiles)
        sharing = sharing[groups[sharing].argsort(kind="stable")]
        sharers = np.array([rows.rows, rows.first_partials, rows.splits]).T[sharing]
        _, firsts, sizes = np.unique(groups[sharing], return_index=True, return_counts=True)
        slots, tiles = rows.slots[sharing[firsts]], tiles[sharing[firsts]]

        pairs = sizes.astype(np.int32) * self._group
        blocks, splits = ceil_div(pairs, self._limits.cascade_pairs), ceil_div(tiles, SPLIT_TILES)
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

        at_once = self._limits.cascade_items_at_once

        def duration(parts: int) -> float:
            rounds = ceil_div(items * parts, at_once)
            return rounds * (tiles / parts + _UNIT_START_TILES)

        return min(1, 2, SUBSPLITS, key=duration) if items <= at_once else 1


def _pack(decode: Ints, prefill: Ints, cascade: Ints, sharers: Ints) -> AttentionPlan:
    prefill_at = HEADER_WORDS + decode.size
    cascade_at = prefill_at + prefill.size
    sharers_at = cascade_at + cascade.size
    header = [len(decode), len(prefill), prefill_at, len(cascade), cascade_at, sharers_at]
    words = np.concatenate([header, decode, prefill, cascade, sharers], axis=None, dtype=np.int32)
    work = ((DECODE, decode), (PREFILL, prefill), (CASCADE, cascade))
    return AttentionPlan(words, sum(kernel for kernel, items in work if len(items)))


def _decode_rows(
    spans: Spans, counts: Ints, groups: Ints, shared_tiles: Ints, window: int | None
) -> _DecodeRows:
    """`counts` are each span's last rows, which the prefill kernel does not take."""
    slots, starts, lengths = spans
    rows = count_up(lengths.cumsum(dtype=np.int32) - counts, counts)
    positions = count_up(starts + lengths - counts, counts)
    first_keys = np.maximum(positions + 1 - window, 0) if window else np.zeros_like(positions)
    first_splits = first_keys // _SPLIT_KEYS
    splits = positions // _SPLIT_KEYS + 1 - first_splits
    slots, starts, groups, shared_tiles = np.repeat(
        [slots, starts, groups, shared_tiles], counts, 1
    )
    return _DecodeRows(rows, slots, positions, starts, first_splits, splits, groups, shared_tiles)


def _decode_items(rows: _DecodeRows) -> Ints:
    """A `DecodeItem` per row and split that is in sight, and not all shared."""
    groups, shared_tiles = rows.groups, rows.shared_tiles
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
