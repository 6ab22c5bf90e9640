"""How a matrix product is divided on the GPU. No choice here changes a bit of its result."""

from functools import lru_cache
from math import inf
from typing import NamedTuple

_PANEL = 64  # inputs; eight rows of a panel take 1 KiB
_MAX_STAGES = 16
_MAX_PORTABLE_TOKENS = 32


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool


class TilePlan(NamedTuple):
    """See launchers.h."""

    blocks: int
    tile_tokens: int
    tile_outputs: int
    cluster: int
    stage_panels: int
    stages: int
    stages_in_flight: int
    shared_bytes: int


class _Tuning(NamedTuple):
    most_tokens: int  # of a tile
    most_outputs: int
    cluster: int
    stage_kib: int
    shared_kib: int  # a block of 112 has room beside it for one of 110, but not for its twin
    flight_kib: int


# By a product's proportions, then by the most tokens that each tuning serves. Past the last one,
# cuBLAS is as fast. Chosen by timing whole steps of the 1B shape on an H100.
_TUNINGS: dict[str, dict[float, _Tuning]] = {
    "qkv": {
        1: _Tuning(64, 64, 1, 34, 110, 32),
        8: _Tuning(64, 64, 1, 25, 110, 48),
        64: _Tuning(64, 64, 2, 34, 220, 64),
        256: _Tuning(64, 128, 2, 34, 220, 220),
    },
    "output": {
        8: _Tuning(64, 64, 1, 34, 112, 32),
        48: _Tuning(64, 64, 2, 9, 112, 48),
        64: _Tuning(64, 64, 2, 25, 150, 220),
    },
    "gate_up": {
        8: _Tuning(64, 64, 1, 9, 110, 48),
        32: _Tuning(64, 128, 1, 9, 110, 32),
        48: _Tuning(64, 128, 1, 9, 220, 220),
        128: _Tuning(64, 256, 2, 9, 220, 220),
        inf: _Tuning(128, 256, 2, 9, 222, 222),
    },
    "down": {
        1: _Tuning(64, 64, 1, 34, 150, 220),
        8: _Tuning(64, 64, 1, 34, 112, 32),
        64: _Tuning(64, 64, 2, 25, 150, 48),
    },
    "head": {
        16: _Tuning(64, 64, 1, 34, 200, 200),
        48: _Tuning(64, 64, 2, 25, 150, 220),
        128: _Tuning(64, 256, 2, 9, 220, 220),
        inf: _Tuning(128, 256, 2, 9, 222, 222),
    },
}


def fuses_norm(card: Card, tokens: int, inputs: int) -> bool:
    """Whether x is small enough for every block to norm it for itself."""
    return card.hopper and tokens == 1 and inputs <= 4096


@lru_cache(maxsize=4096)
def plan_projection(
    card: Card, tokens: int, outputs: int, inputs: int, normed: bool
) -> tuple[int, ...] | None:
    """A `TilePlan`; nothing for the portable kernel; None leaves the product to cuBLAS."""
    if not card.hopper:
        return () if tokens <= _MAX_PORTABLE_TOKENS else None
    for most_tokens, tuning in _TUNINGS[_proportions(outputs, inputs)].items():
        if tokens <= most_tokens:
            return _plan_tiles(card, tokens, outputs, inputs, normed, tuning)
    return None


def _proportions(outputs: int, inputs: int) -> str:
    least_ratios = {"head": 16, "gate_up": 4, "qkv": 1.1, "output": 0.45, "down": 0}
    return next(name for name, ratio in least_ratios.items() if outputs >= ratio * inputs)


def _plan_tiles(
    card: Card, tokens: int, outputs: int, inputs: int, normed: bool, tuning: _Tuning
) -> TilePlan:
    # The narrowest tiles that leave no multiprocessor two of them.
    rows, width = _ceil_div(tokens, tuning.most_tokens), 16
    while width < tuning.most_outputs and rows * _ceil_div(outputs, width) > card.multiprocessors:
        width *= 2
    wide, panels = width >= 128, inputs // _PANEL
    cluster = tuning.cluster if wide or panels % tuning.cluster == 0 else 1
    token_blocks, output_blocks = (cluster, 1) if wide else (1, cluster)
    rows = _ceil_div(rows, token_blocks)
    tile_tokens = tokens if tokens < 8 else _ceil_div(tokens, rows * token_blocks * 8) * 8
    tiles = rows * _ceil_div(outputs, width * output_blocks)
    rounds = _ceil_div(tiles, card.multiprocessors // cluster)

    lines = width + (0 if normed else tile_tokens)
    most_panels = 1 if wide else max(cluster, tuning.stage_kib * 8 // lines)
    stage_panels = max(n for n in range(1, most_panels + 1) if panels % n == n % output_blocks == 0)
    overhang_kib = max(0, 8 - stage_panels * width // 8)
    ring_kib = tuning.shared_kib - overhang_kib - (_ceil_div(panels, 8) if normed else 0)
    fitting = ring_kib // _ceil_div(stage_panels * lines, 8)
    stages = max(2, min(_MAX_STAGES, fitting, rounds * panels // stage_panels))
    in_flight = max(1, min(stages, tuning.flight_kib * 8 // (stage_panels * width)))
    blocks = _ceil_div(tiles, rounds) * cluster
    ring = (stage_panels, stages, in_flight, tuning.shared_kib * 1024)
    return TilePlan(blocks, tile_tokens, width, cluster, *ring)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
