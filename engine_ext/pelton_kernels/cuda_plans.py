"""How the CUDA projection kernels divide a matrix product. No choice here changes a bit."""

from functools import lru_cache
from typing import NamedTuple

_PANEL = 64  # inputs; a row of a panel is 128 bytes
_PANEL_ROW_BYTES = 128
_SHARED_RING_BYTES = 111 * 1024  # leaves room on a multiprocessor for the next kernel's ring
_WHOLE_RING_BYTES = 222 * 1024
_PORTABLE_RING_BYTES = 97 * 1024
_STAGE_BYTES = 20 * 1024
_MAX_STREAM_TOKENS = 32


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool


class StreamPlan(NamedTuple):
    """See launchers.h."""

    blocks: int
    pass_rows: int
    warp_rows: int
    stage_panels: int
    stages: int
    l2_stages: int


class TilePlan(NamedTuple):
    """See launchers.h."""

    blocks: int
    tile_tokens: int
    tile_outputs: int
    stages: int
    cluster: int


def fuses_norm(tokens: int, inputs: int) -> bool:
    """Whether x is small enough for every block to norm it for itself."""
    return tokens <= 8 and (tokens + 1) * inputs * 2 <= 40 * 1024


@lru_cache(maxsize=4096)
def plan_projection(
    card: Card, tokens: int, outputs: int, inputs: int, normed: bool
) -> StreamPlan | TilePlan | None:
    """None leaves the product to cuBLAS."""
    if tokens <= _MAX_STREAM_TOKENS:
        return _plan_stream(card, tokens, outputs, inputs, normed)
    return None


def _plan_stream(card: Card, tokens: int, outputs: int, inputs: int, normed: bool) -> StreamPlan:
    warp_rows = 8 if tokens <= 16 else 16
    choices = range(warp_rows * (8 // _ceil_div(tokens, 16)), 0, -warp_rows)
    block_rows = {n: n * _ceil_div(outputs, n * card.multiprocessors) for n in choices}
    pass_rows = next(n for n in choices if block_rows[n] <= 1.05 * min(block_rows.values()))
    ring_bytes = _SHARED_RING_BYTES if card.hopper else _PORTABLE_RING_BYTES
    return stream_plan(
        card, tokens, outputs, inputs, normed, pass_rows, warp_rows, _STAGE_BYTES, ring_bytes, 0
    )


def stream_plan(
    card: Card,
    tokens: int,
    outputs: int,
    inputs: int,
    normed: bool,
    pass_rows: int,
    warp_rows: int,
    stage_limit: int,
    ring_bytes: int,
    l2_bytes: int,
) -> StreamPlan:
    passes = _ceil_div(outputs, pass_rows)
    rounds = _ceil_div(passes, card.multiprocessors)
    panels = inputs // _PANEL
    rows = pass_rows + (0 if normed else tokens)
    most = max(1, stage_limit // (rows * _PANEL_ROW_BYTES))
    stage_panels = max(n for n in range(1, most + 1) if panels % n == 0)
    stage_bytes = _ceil_div(stage_panels * rows, 8) * 8 * _PANEL_ROW_BYTES
    ring_bytes -= (tokens + 1) * inputs * 2 if normed else 0
    stages = min(16, ring_bytes // stage_bytes, rounds * panels // stage_panels)
    l2_stages = l2_bytes // (stage_panels * pass_rows * _PANEL_ROW_BYTES)
    return StreamPlan(
        _ceil_div(passes, rounds), pass_rows, warp_rows, stage_panels, stages, l2_stages
    )


def tile_plan(
    card: Card,
    tokens: int,
    outputs: int,
    most_tokens: int,
    tile_outputs: int,
    cluster: int,
    ring_bytes: int,
) -> TilePlan:
    rows = _ceil_div(tokens, most_tokens * cluster)
    tile_tokens = _ceil_div(tokens, rows * cluster * 8) * 8
    tiles = rows * _ceil_div(outputs, tile_outputs)
    stages = min(32, ring_bytes // ((tile_tokens + tile_outputs) * _PANEL_ROW_BYTES))
    return TilePlan(
        min(tiles, card.multiprocessors // cluster) * cluster,
        tile_tokens,
        tile_outputs,
        stages,
        cluster,
    )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
