"""How a dense GEMM is tiled. No choice here changes a bit of its result."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pelton_kernels.cuda.gemm.tunings import SHARING_FLIGHT_KIB, Pipeline, Tuning, find_tuning
from pelton_kernels.cuda.rounding import ceil_div, round_up

MAX_PORTABLE_TOKENS = 32
WIDE = 128  # outputs, from which a tile has one panel to a stage
_WIDTHS = (16, 32, 64, 128, 256)
_PANEL = 64  # inputs; eight rows of a panel take 1 KiB
_MAX_STAGES = 16
_GROUP_TOKENS = 64  # of one warpgroup; a block has up to two

# For `_cycles`, fitted to an H100.
_LINE_BYTES = 32  # of a token or an output, in one step of 16 inputs
_SHARED_BYTES_PER_CYCLE = 128
L2_BYTES_PER_CYCLE = 52  # into one multiprocessor, while all of them load
_STAGE_CYCLES = 480  # at least
_WRITE_CYCLES_PER_COLUMN = 1  # for each warpgroup
_WEIGHT_BYTES_PER_CYCLE = 22_000  # for every reading of the weights, over all clusters
_CROWDING_CYCLES = 7000  # with most multiprocessors busy, the next kernel starts later


class Card(NamedTuple):
    multiprocessors: int
    hopper: bool


class Gemm(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    normed: bool  # by the kernel itself
    shares_x: bool = False  # with a kernel that runs beside it


class Tiling(NamedTuple):
    tile_tokens: int
    tile_outputs: int
    cluster: int = 1


class DensePlan(NamedTuple):
    """See launchers.h."""

    tile_tokens: int
    tile_outputs: int
    cluster: int
    stage_panels: int
    stages: int
    stages_in_flight: int
    shared_bytes: int


class ExpertPlans(NamedTuple):
    tile_rows: int  # the most that one entry of the routing's list of tiles has
    most_tiles: int
    gate_up: tuple[int, ...]
    down: tuple[int, ...]


def fuses_norm(card: Card, tokens: int, inputs: int) -> bool:
    """Whether x is small enough for every block to norm it for itself."""
    return card.hopper and tokens == 1 and inputs <= 4096


@lru_cache(maxsize=4096)
def plan_dense_gemm(card: Card, gemm: Gemm) -> tuple[int, ...] | None:
    """A `DensePlan` on Hopper. Elsewhere, an empty plan for our kernel, or None for cuBLAS."""
    if not card.hopper:
        return () if gemm.tokens <= MAX_PORTABLE_TOKENS else None
    if tuning := find_tuning(card.multiprocessors, gemm.tokens, gemm.outputs, gemm.inputs):
        tiling, pipeline = _tuned_tiling(card, gemm, tuning), tuning.pipeline
        if gemm.shares_x and tiling.tile_outputs >= WIDE:
            pipeline = pipeline._replace(flight_kib=SHARING_FLIGHT_KIB)
        return plan_tiles(card, gemm, tiling, pipeline)
    tiling = min(tilings(gemm), key=lambda each: _cycles(card, gemm, each))
    return plan_tiles(card, gemm, tiling, _pipeline_of(tiling))


@lru_cache(maxsize=4096)
def plan_experts(
    card: Card, gate_up: Gemm, width: int, count: int, chosen: int, most_rows: int
) -> ExpertPlans:
    """`gate_up` is one expert's, with all of the step's tokens. `down` takes `width` inputs."""
    tokens, pairs = gate_up.tokens, gate_up.tokens * chosen
    down = Gemm(tokens, gate_up.inputs, width, False)
    # Few experts get three deviations more than an even share. One that does takes two tiles.
    share = pairs / count
    rows = min(tokens, most_rows, round_up(int(share + 3 * share**0.5) + 8, 8))
    if rows <= _GROUP_TOKENS // 2:
        tiling = Tiling(rows, WIDE // 2)
    elif rows <= _GROUP_TOKENS:
        tiling = Tiling(rows, WIDE)
    else:
        cluster = 1 if rows <= 2 * _GROUP_TOKENS else 2
        tiling = Tiling(min(round_up(rows // cluster, 8), 2 * _GROUP_TOKENS), 2 * WIDE, cluster)
    tile_rows = tiling.tile_tokens * tiling.cluster if card.hopper else MAX_PORTABLE_TOKENS
    most_tiles = min(pairs, count + pairs // tile_rows)
    if not card.hopper:
        return ExpertPlans(tile_rows, most_tiles, (), ())
    # Its K loop is short, so `down` is better off with fewer and wider tiles.
    down_tiling = tiling._replace(tile_outputs=max(WIDE, tiling.tile_outputs))
    pipeline = Pipeline(flight_kib=64) if 1 < rows <= _GROUP_TOKENS // 2 else Pipeline()
    return ExpertPlans(
        tile_rows,
        most_tiles,
        plan_tiles(card, gate_up, tiling, pipeline, most_tiles),
        plan_tiles(card, down, down_tiling, pipeline, most_tiles),
    )


def _tuned_tiling(card: Card, gemm: Gemm, tuning: Tuning) -> Tiling:
    """The narrowest tiles that leave no multiprocessor two of them.

    A kernel beside it is slow on a multiprocessor that streams weights, and so gets half of them.
    """
    room = card.multiprocessors // (2 if gemm.shares_x else 1)
    rows = ceil_div(gemm.tokens, _GROUP_TOKENS)
    width, widest = tuning.narrowest, tuning.widest
    if gemm.shares_x:
        widest = max(widest, WIDE // 2)
    if gemm.normed:
        widest = min(widest, WIDE // 2)
    while width < widest and rows * ceil_div(gemm.outputs, width) > room:
        width *= 2
    return _evened_out(gemm, Tiling(_GROUP_TOKENS, width))


def tilings(gemm: Gemm) -> Iterator[Tiling]:
    sizes = (_GROUP_TOKENS, 2 * _GROUP_TOKENS)
    for tokens, width, cluster in itertools.product(sizes, _WIDTHS, (1, 2)):
        if width >= WIDE or gemm.inputs // _PANEL % cluster == 0:
            yield _evened_out(gemm, Tiling(tokens, width, cluster))


def _evened_out(gemm: Gemm, most: Tiling) -> Tiling:
    """As many tiles, with the tokens shared out evenly."""
    blocks = round_up(ceil_div(gemm.tokens, most.tile_tokens), most.cluster)
    even = round_up(ceil_div(gemm.tokens, blocks), 8)
    return most._replace(tile_tokens=gemm.tokens if gemm.tokens < 8 else even)


def _cycles(card: Card, gemm: Gemm, tiling: Tiling) -> float:
    """Each step of 16 inputs waits for the tensor cores, shared memory, L2 or its stage."""
    tokens, width, cluster = tiling
    groups, tiles = ceil_div(tokens, _GROUP_TOKENS), _count_tiles(gemm, tiling)
    shared_lines = groups * (_GROUP_TOKENS + width) + tokens + width  # read, and written
    step = max(
        groups * width / 2,
        shared_lines * _LINE_BYTES / _SHARED_BYTES_PER_CYCLE,
        (tokens + width / cluster) * _LINE_BYTES / L2_BYTES_PER_CYCLE,
        _STAGE_CYCLES / (4 * _stage_panels(gemm, tiling, _pipeline_of(tiling))),
    )
    tile = gemm.inputs / 16 * step + _WRITE_CYCLES_PER_COLUMN * groups * width
    readings = tiles * width * 2 * gemm.inputs / _WEIGHT_BYTES_PER_CYCLE
    crowding = _CROWDING_CYCLES if tiles * cluster > 0.75 * card.multiprocessors else 0
    return readings + crowding + tile * ceil_div(tiles, card.multiprocessors // cluster)


def _pipeline_of(tiling: Tiling) -> Pipeline:
    """The narrowest tiles are done with a panel too soon for small stages."""
    return Pipeline(stage_kib=50) if tiling.tile_outputs <= 32 else Pipeline()


def plan_tiles(
    card: Card, gemm: Gemm, tiling: Tiling, pipeline: Pipeline, listed_rows: int | None = None
) -> DensePlan:
    """`listed_rows` is the room in a list of row tiles, if the kernel goes by one."""
    tiles = _count_tiles(gemm, tiling, listed_rows)
    rounds = ceil_div(tiles, card.multiprocessors // tiling.cluster)
    panels, stage_panels = gemm.inputs // _PANEL, _stage_panels(gemm, tiling, pipeline)
    most_stages = min(_MAX_STAGES, rounds * panels // stage_panels)
    weight_kib = stage_panels * tiling.tile_outputs // 8
    overhang_kib = max(0, 8 - weight_kib)  # wgmma reads 64 rows of x, however few there are
    normed_kib = ceil_div(panels, 8) if gemm.normed else 0
    left_kib = pipeline.shared_kib - overhang_kib - normed_kib
    fitting = left_kib // ceil_div(stage_panels * _lines(gemm, tiling), 8)
    stages = max(2, min(most_stages, fitting))
    in_flight = max(1, min(stages, pipeline.flight_kib // weight_kib))
    sizes = (stage_panels, stages, in_flight, pipeline.shared_kib * 1024)
    return DensePlan(*tiling, *sizes)


def _stage_panels(gemm: Gemm, tiling: Tiling, pipeline: Pipeline) -> int:
    if tiling.tile_outputs >= WIDE:
        return 1
    most = max(tiling.cluster, pipeline.stage_kib * 8 // _lines(gemm, tiling))
    counts = range(tiling.cluster, most + 1, tiling.cluster)
    return max(count for count in counts if gemm.inputs // _PANEL % count == 0)


def _lines(gemm: Gemm, tiling: Tiling) -> int:
    """The rows of a panel in the pipeline."""
    return tiling.tile_outputs + (0 if gemm.normed else tiling.tile_tokens)


def _count_tiles(gemm: Gemm, tiling: Tiling, rows: int | None = None) -> int:
    rows = rows or ceil_div(gemm.tokens, tiling.tile_tokens * tiling.cluster)
    return rows * ceil_div(gemm.outputs, tiling.tile_outputs)
