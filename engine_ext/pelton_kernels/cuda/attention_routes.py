"""Chooses which attention kernel takes a span of several rows. No choice changes a bit.

The prefill kernel takes a block of rows through all of its keys on one multiprocessor. That wastes
least, but leaves the others idle when a step has few rows and deep contexts. The cascade and decode
kernels share the keys out by splits instead, and meet in a workspace.
"""

from typing import NamedTuple

import numpy as np

from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.types import Flags, Ints, Spans

# These mirror the kernels' constants.
TILE_KEYS = 64
SPLIT_TILES = 32

# Microseconds of one multiprocessor, for one KV head of 128 on an H100.
_MEMORY_TILE = 1.4  # the first reading of a tile, while all multiprocessors read
_DECODE_TILE = 0.45  # for one row, from L2
_CASCADE_TILE = 0.85  # for one item
_PREFILL_TILE = 0.9
_PREFILL_START_TILES = 2
_ROW_START = 1.5
_PARTIAL = 1.3  # writing a row's split to the workspace, and folding it
_LAUNCH = 3.0
_FEW_OF_A_WAVE = 0.15  # more rows would take the other kernels as long as the wave
_DEEP = 4  # cached tokens for each of a span's rows


class KernelLimits(NamedTuple):
    """An item has pairs of a token and a query head, for every KV head."""

    prefill_pairs: int
    cascade_pairs: int
    cascade_items_at_once: int
    multiprocessors_per_head: float  # for each slice of a KV head
    partials: int  # splits of rows, that the workspace holds
    unit_slices: int = 1  # of a head, that a block of the prefill or cascade kernel takes together


class Routes(NamedTuple):
    """For each span."""

    prefills: Flags
    cascades: Flags  # whether its rows read the tiles before them together, in a group of their own


def overflowing_rows(spans: Spans, prefills: Flags, group: int, limits: KernelLimits) -> Ints:
    """For each span: its last few rows, if they alone would start another wave of prefill blocks.

    Over a deep context that wave takes as long as a full one, and the other kernels are quicker.
    """
    rows, at_once = spans.lengths, limits.multiprocessors_per_head * limits.unit_slices
    items = ceil_div(rows * group, limits.prefill_pairs)
    in_full_waves = (items // at_once * at_once).astype(np.int32) * limits.prefill_pairs // group
    left, wave = np.maximum(rows - in_full_waves, 0), at_once * limits.prefill_pairs / group
    is_few = (in_full_waves > 0) & (left < _FEW_OF_A_WAVE * wave)
    is_deep = spans.starts >= _DEEP * rows  # else its blocks differ in length, and even out
    overflowing: Ints = left * (prefills & is_few & is_deep & (prefills.sum() == 1))
    return overflowing


def choose_routes(
    spans: Spans, prefix_tiles: Ints, group: int, limits: KernelLimits, window: int | None
) -> Routes:
    """`prefix_tiles` are those that each span shares with other sequences."""
    rows = spans.lengths
    keys = np.minimum(spans.starts + rows, window + rows) if window else spans.starts + rows
    tiles = keys // TILE_KEYS + 1
    splits = ceil_div(tiles, SPLIT_TILES)

    own_tiles = tiles - prefix_tiles
    apart = own_tiles * np.maximum(_MEMORY_TILE, rows * _DECODE_TILE)
    apart += rows * (_ROW_START * ceil_div(own_tiles, SPLIT_TILES) + _PARTIAL * (splits - 1))
    apart += prefix_tiles * _CASCADE_TILE * rows * group / limits.cascade_pairs
    items = ceil_div(rows * group, limits.cascade_pairs)
    together = tiles * np.maximum(_MEMORY_TILE, items * _CASCADE_TILE)
    together += rows * (_ROW_START + _PARTIAL * splits + _DECODE_TILE * rows / TILE_KEYS)
    cascades = (together < apart) & (rows > 1) & (window is None)
    split = np.where(cascades, together, apart) / limits.multiprocessors_per_head

    latency = (tiles + _PREFILL_START_TILES) * _PREFILL_TILE
    items = ceil_div(rows * group, limits.prefill_pairs)
    prefill = np.maximum(tiles * _MEMORY_TILE, items * latency) / limits.multiprocessors_per_head

    # The deepest n spans are split, for the n with which the step ends soonest.
    several = np.flatnonzero(rows > 1)
    several = several[(-tiles[several]).argsort(kind="stable")]
    splitting = np.append(0, split[several].cumsum() + (0 if (rows == 1).any() else _LAUNCH))
    longest = latency[several] * limits.unit_slices
    prefilling = np.maximum(prefill[several][::-1].cumsum()[::-1], longest) + _LAUNCH
    prefills = np.zeros(len(rows), np.bool_)
    prefills[several[(splitting + np.append(prefilling, 0)).argmin() :]] = True
    return Routes(prefills, cascades & ~prefills)
