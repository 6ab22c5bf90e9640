"""How a matrix product is divided on the GPU. No choice here changes a bit of its result."""

from functools import lru_cache
from math import inf
from typing import NamedTuple

_PANEL = 64  # inputs; eight rows of a panel take 1 KiB
_MAX_STAGES = 16
_MAX_PORTABLE_TOKENS = 32
MAX_FP8_TOKENS = 256  # past it, widening the weights once beats widening them for every tile


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool


class Product(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    normed: bool  # by the kernel itself
    fp8: bool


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
    fp8_stages: int


class _Tuning(NamedTuple):
    most_tokens: int  # of a tile
    most_outputs: int
    cluster: int
    stage_kib: int
    shared_kib: int  # a block of 112 has room beside it for one of 110, but not for its twin
    flight_kib: int
    fp8_kib: int = 0  # of shared_kib, for FP8 weights that wait to be widened


# By a product's proportions, then by the most tokens that each tuning serves. Past the last one,
# cuBLAS is as fast. Chosen by timing whole steps of the 1B shape on an H100.
_TUNINGS: dict[str, dict[float, _Tuning]] = {
    "qkv": {
        1: _Tuning(64, 64, 1, 34, 150, 32),
        8: _Tuning(64, 64, 1, 25, 220, 220),
        64: _Tuning(64, 64, 2, 34, 220, 48),
        256: _Tuning(64, 128, 2, 34, 220, 220),
    },
    "output": {
        8: _Tuning(64, 64, 1, 25, 112, 32),
        48: _Tuning(64, 64, 2, 25, 112, 48),
        64: _Tuning(64, 64, 2, 25, 150, 220),
    },
    "gate_up": {
        1: _Tuning(64, 64, 1, 9, 110, 48),
        8: _Tuning(64, 64, 1, 18, 135, 48),
        48: _Tuning(64, 128, 1, 9, 220, 220),
        128: _Tuning(64, 256, 2, 9, 220, 220),
        inf: _Tuning(128, 256, 2, 9, 222, 222),
    },
    "down": {
        1: _Tuning(64, 64, 1, 34, 150, 220),
        8: _Tuning(64, 64, 1, 25, 150, 32),
        64: _Tuning(64, 64, 2, 25, 150, 48),
    },
    "head": {
        16: _Tuning(64, 64, 1, 34, 200, 200),
        48: _Tuning(64, 64, 2, 25, 150, 220),
        128: _Tuning(64, 256, 2, 9, 220, 220),
        inf: _Tuning(128, 256, 2, 9, 222, 222),
    },
}
_FP8_TUNINGS: dict[str, dict[float, _Tuning]] = {
    "qkv": {
        8: _Tuning(64, 64, 1, 20, 110, 32, 32),
        MAX_FP8_TOKENS: _Tuning(64, 128, 2, 50, 220, 64, 48),
    },
    "output": {
        8: _Tuning(64, 64, 1, 34, 112, 32, 32),
        MAX_FP8_TOKENS: _Tuning(64, 64, 2, 50, 220, 48, 32),
    },
    "gate_up": {
        8: _Tuning(64, 64, 1, 36, 110, 48, 32),
        MAX_FP8_TOKENS: _Tuning(128, 128, 1, 18, 220, 64, 64),
    },
    "down": {
        1: _Tuning(64, 64, 1, 18, 112, 16, 16),
        8: _Tuning(64, 64, 1, 34, 112, 32, 32),
        MAX_FP8_TOKENS: _Tuning(64, 64, 2, 50, 220, 48, 32),
    },
    "head": {
        8: _Tuning(64, 64, 1, 36, 200, 128, 64),
        inf: _Tuning(128, 128, 1, 18, 220, 64, 64),
    },
}


def fuses_norm(card: Card, tokens: int, inputs: int) -> bool:
    """Whether x is small enough for every block to norm it for itself."""
    return card.hopper and tokens == 1 and inputs <= 4096


@lru_cache(maxsize=4096)
def plan_projection(card: Card, product: Product) -> tuple[int, ...] | None:
    """A `TilePlan`; nothing for the portable kernel; None leaves the product to cuBLAS."""
    if not card.hopper:
        return () if product.tokens <= _MAX_PORTABLE_TOKENS else None
    tunings = _FP8_TUNINGS if product.fp8 else _TUNINGS
    for most_tokens, tuning in tunings[_proportions(product.outputs, product.inputs)].items():
        if product.tokens <= most_tokens:
            return _plan_tiles(card, product, tuning)
    return None


def _proportions(outputs: int, inputs: int) -> str:
    least_ratios = {"head": 16, "gate_up": 4, "qkv": 1.1, "output": 0.45, "down": 0}
    return next(name for name, ratio in least_ratios.items() if outputs >= ratio * inputs)


def _plan_tiles(card: Card, product: Product, tuning: _Tuning) -> TilePlan:
    tokens, outputs, inputs, normed, fp8 = product
    # The narrowest tiles that leave no multiprocessor two of them.
    rows, width = _ceil_div(tokens, tuning.most_tokens), 16
    widest = min(tuning.most_outputs, 64) if normed else tuning.most_outputs
    while width < widest and rows * _ceil_div(outputs, width) > card.multiprocessors:
        width *= 2
    wide, panels = width >= 128, inputs // _PANEL
    can_share = not fp8 if wide else panels % tuning.cluster == 0
    cluster = tuning.cluster if can_share else 1
    token_blocks, output_blocks = (cluster, 1) if wide else (1, cluster)
    rows = _ceil_div(rows, token_blocks)
    tile_tokens = tokens if tokens < 8 else _ceil_div(tokens, rows * token_blocks * 8) * 8
    tiles = rows * _ceil_div(outputs, width * output_blocks)
    rounds = _ceil_div(tiles, card.multiprocessors // cluster)
    tiling = (_ceil_div(tiles, rounds) * cluster, tile_tokens, width, cluster)

    lines = width + (0 if normed else tile_tokens)
    most_panels = 1 if wide else max(cluster, tuning.stage_kib * 8 // lines)
    stage_panels = max(n for n in range(1, most_panels + 1) if panels % n == n % output_blocks == 0)
    most_stages = min(_MAX_STAGES, rounds * panels // stage_panels)
    widened_kib = stage_panels * width // 8
    weight_kib = widened_kib // 2 if fp8 else widened_kib
    fp8_stages = min(most_stages, tuning.fp8_kib // weight_kib)
    overhang_kib = max(0, 8 - widened_kib)  # wgmma reads 64 rows of x, however few there are
    other_kib = overhang_kib + fp8_stages * weight_kib + (_ceil_div(panels, 8) if normed else 0)
    fitting = (tuning.shared_kib - other_kib) // _ceil_div(stage_panels * lines, 8)
    stages = max(2, min(most_stages, fitting))
    in_flight = max(1, min(fp8_stages or stages, tuning.flight_kib // weight_kib))
    return TilePlan(*tiling, stage_panels, stages, in_flight, tuning.shared_kib * 1024, fp8_stages)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
