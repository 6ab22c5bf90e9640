"""Tiles and pipelines for GEMMs of few tokens.

With few tokens, what counts is how a kernel hands over to the next. Only timing whole steps shows
that, and these were timed on an H100. A GEMM is tuned by its proportions, by the weights that
one multiprocessor reads, and by how many multiprocessors get a tile.
"""

from math import inf
from typing import NamedTuple

from pelton_kernels.cuda.attention_plans import CASCADE, DECODE
from pelton_kernels.cuda.rounding import ceil_div

# Past this, dequantizing the weights once is quicker than dequantizing them for every tile.
MAX_STREAMED_TOKENS = 256
SHARING_FLIGHT_KIB = 32  # more would hold up the loads of a kernel that runs beside the GEMM


class Pipeline(NamedTuple):
    """The shared memory that operands stream through."""

    stage_kib: int = 34
    shared_kib: int = 222  # a block of 112 has room beside it for one of 110, but not for its twin
    flight_kib: int = 222  # of weights that are asked for and have not yet arrived
    ahead_mib: int = 0  # of the next GEMM's weights, which a 4-bit GEMM brings into L2
    ahead_rate: int = 1200  # in bytes a cycle, of the 1,500 that memory can give


class Tuning(NamedTuple):
    """Of a kind's tunings, a GEMM takes the first whose limits it is within."""

    up_to_tokens: int
    pipeline: Pipeline
    narrowest: int = 16  # outputs in a tile
    widest: int = 64
    up_to_kib: float = inf  # of weights on the busiest multiprocessor, with the narrowest tiles
    balances: bool = False  # whether tiles are narrowed to keep more multiprocessors busy


# Outputs per input, from which a GEMM counts as one of these.
_LEAST_RATIOS = {
    "head": 16,
    "gate_up": 4,
    "wide_qkv": 2,
    "qkv": 1.1,
    "output": 0.45,
    "down": 0.12,
    "router": 0,
}

# So few weights nearly fit in half of the shared memory. They can load there while attention, or
# another GEMM, runs in the other half.
_SMALL_KIB = 128
_BESIDE_ATTENTION = Pipeline(stage_kib=25, shared_kib=112, flight_kib=32)
_SHARING = Pipeline(stage_kib=18, shared_kib=110)
_FEW = Pipeline(flight_kib=64)
_PACED = Pipeline(stage_kib=50, flight_kib=64)
_DEEP = Pipeline(flight_kib=96)
_TUNINGS = {
    "qkv": (
        Tuning(1, _BESIDE_ATTENTION, narrowest=32, up_to_kib=_SMALL_KIB),
        Tuning(32, _FEW, widest=32),
        Tuning(64, _PACED),
    ),
    "wide_qkv": (Tuning(8, _FEW, balances=True), Tuning(64, Pipeline())),
    "output": (
        Tuning(16, _SHARING._replace(flight_kib=48), narrowest=32, up_to_kib=_SMALL_KIB),
        Tuning(32, _SHARING, narrowest=32, up_to_kib=_SMALL_KIB),
        Tuning(8, _BESIDE_ATTENTION, up_to_kib=_SMALL_KIB),
        Tuning(32, _FEW, narrowest=32),
        Tuning(64, _PACED, narrowest=32),
    ),
    "gate_up": (
        Tuning(32, _FEW, narrowest=64, up_to_kib=_SMALL_KIB),
        Tuning(8, _FEW, widest=32),
        Tuning(32, _FEW, widest=128, balances=True),
        Tuning(64, _PACED, widest=128),
    ),
    "down": (
        Tuning(32, _DEEP, narrowest=32, up_to_kib=Pipeline().shared_kib),
        Tuning(8, _FEW, up_to_kib=2 * _SMALL_KIB),
        Tuning(32, _PACED, up_to_kib=2 * _SMALL_KIB),
        Tuning(32, _DEEP),
        Tuning(64, _PACED),
    ),
    "router": (Tuning(64, _SHARING),),
    "head": (
        Tuning(16, Pipeline(shared_kib=200)),
        Tuning(48, Pipeline(stage_kib=25, shared_kib=150)),
        Tuning(64, Pipeline(), widest=128),
    ),
}
_ONE_WAVE = Tuning(256, Pipeline(), widest=128)
_TOLERATED_IDLING = 0.15  # of the multiprocessors, for the sake of wider tiles

# For quantized weights and up to 8 tokens: by kind, or for any.
_DEQUANTIZED_PIPELINES = {
    "wide_qkv": Pipeline(shared_kib=150, flight_kib=64),
    "output": Pipeline(shared_kib=112, flight_kib=64),
    "down": Pipeline(shared_kib=112, flight_kib=64),
    "any": Pipeline(shared_kib=110, flight_kib=64),
}
_FOUR_BIT_ROW_PIPELINES = _DEQUANTIZED_PIPELINES | {  # for one token
    "qkv": Pipeline(shared_kib=72, flight_kib=16),
    "output": Pipeline(shared_kib=180, flight_kib=32, ahead_mib=16),
    "gate_up": Pipeline(shared_kib=110),
    "down": Pipeline(stage_kib=50, shared_kib=112, flight_kib=32),
}
_FP8_PIPELINES = {
    "wide_qkv": Pipeline(shared_kib=112, flight_kib=64),
    "output": Pipeline(shared_kib=150, flight_kib=64),
    "down": _PACED,
    "any": Pipeline(flight_kib=64),
}
_SHORT_FP8_PIPELINES = _FP8_PIPELINES | {  # for up to 2,048 inputs
    "qkv": Pipeline(shared_kib=112, flight_kib=64),
    "output": Pipeline(shared_kib=110, flight_kib=64),
    "gate_up": Pipeline(shared_kib=180, flight_kib=64),
}
RESIDENT_KIB = {1: 225, 2: 110, 3: 56}  # the most for each block, by how many a multiprocessor has


def _kind(outputs: int, inputs: int) -> str:
    return next(name for name, ratio in _LEAST_RATIOS.items() if outputs >= ratio * inputs)


def find_quant_pipeline(
    tokens: int, outputs: int, inputs: int, bits: int, in_fp8: bool
) -> Pipeline:
    if tokens > 32:
        return Pipeline(stage_kib=72 if in_fp8 else 48, shared_kib=225 if tokens > 64 else 222)
    if tokens > 8 or inputs > 16_384:  # beside so long a row, a small pipeline has too few stages
        return Pipeline(stage_kib=48, flight_kib=64)
    if in_fp8:
        pipelines = _SHORT_FP8_PIPELINES if inputs <= 2048 else _FP8_PIPELINES
    else:
        pipelines = _FOUR_BIT_ROW_PIPELINES if (tokens, bits) == (1, 4) else _DEQUANTIZED_PIPELINES
    return pipelines.get(_kind(outputs, inputs), pipelines["any"])


def find_tuning(multiprocessors: int, tokens: int, outputs: int, inputs: int) -> Tuning | None:
    """None leaves the choice to the cost model."""
    if _is_one_short_wave(multiprocessors, tokens, outputs, inputs):
        return _ONE_WAVE
    for tuning in _TUNINGS[_kind(outputs, inputs)]:
        waves = ceil_div(ceil_div(outputs, tuning.narrowest), multiprocessors)
        busiest_kib = waves * tuning.narrowest * inputs * 2 / 1024
        if tokens > tuning.up_to_tokens or busiest_kib > tuning.up_to_kib:
            continue
        if tuning.balances:
            balanced = _balanced_width(multiprocessors, outputs)
            return tuning._replace(widest=min(tuning.widest, balanced))
        return tuning
    return None


def busy_share(multiprocessors: int, tiles: int) -> float:
    """The share of the multiprocessors that have a tile, over all the waves that these take."""
    return tiles / (ceil_div(tiles, multiprocessors) * multiprocessors)


def _balanced_width(multiprocessors: int, outputs: int) -> int:
    """The widest tiles that keep nearly as many multiprocessors busy as any would."""
    busy = {width: busy_share(multiprocessors, ceil_div(outputs, width)) for width in (32, 64, 128)}
    enough = max(busy.values()) - _TOLERATED_IDLING
    return max(width for width, share in busy.items() if share >= enough)


def _is_one_short_wave(multiprocessors: int, tokens: int, outputs: int, inputs: int) -> bool:
    """Whether four rows of tiles, each 64 by 128 and nearly full, about fill the card once.

    With a short K loop they are quicker than the taller tiles that the cost model would choose.
    """
    tiles = 4 * ceil_div(outputs, 128)
    is_one_wave = 0.7 * multiprocessors <= tiles <= multiprocessors
    return 224 < tokens <= 256 and inputs <= 2048 and is_one_wave


def pages_ahead(tokens: int, page_bytes: int, attention_kernels: int) -> int:
    """For kv_prefetch.cuh, in pages of one head. More tokens leave memory idle for longer."""
    if not attention_kernels & DECODE:
        return 0
    if attention_kernels & CASCADE:
        return 64 * 1024 // page_bytes if tokens > 64 else 0
    return 192 * 1024 // page_bytes if tokens > 64 else min(16, 128 * 1024 // page_bytes)
