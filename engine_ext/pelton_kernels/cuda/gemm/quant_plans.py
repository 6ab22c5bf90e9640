"""How a quantized GEMM is tiled on Hopper. No choice here changes a bit of its result."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pelton_kernels.cuda.gemm.dense_plans import L2_BYTES_PER_CYCLE, Card
from pelton_kernels.cuda.gemm.tunings import RESIDENT_KIB, find_quant_pipeline
from pelton_kernels.cuda.rounding import ceil_div, round_up
from pelton_kernels.weights import Format

_WIDTHS = (16, 32, 64, 128, 256)  # the tokens that a kernel's wgmma takes
_GROUP_OUTPUTS = 64  # of one warpgroup; a block has up to two
_TILE_K = 128
_HALVED_OUTPUTS = 32
_FEW_TOKENS = 32  # past it, the tensor cores take longer than the dequantizing
# In a K tile, to read and dequantize the weights; by the warpgroups on a multiprocessor.
_WARP_CYCLES = {1: 230, 2: 370, 3: 540, 4: 690}
_WAIT_CYCLES = 50  # in a K tile
_WRITE_CYCLES_PER_TOKEN = 8  # for each warpgroup


class QuantGemm(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    format: Format
    group: int
    in_fp8: bool


class _Tiling(NamedTuple):
    tokens: int
    groups: int  # of warps, in a block
    residents: int


class QuantPlan(NamedTuple):
    """See launchers.h."""

    tile_tokens: int
    tile_outputs: int
    residents: int
    stage_bytes: int
    shared_bytes: int
    flight_bytes: int


def most_tile_tokens(format: Format, in_fp8: bool = False) -> int:
    """Beside more rows of bf16, whole bytes of weights would leave the pipeline only two stages."""
    return _WIDTHS[-1] if in_fp8 or format.codes_per_byte == 2 else _WIDTHS[-2]


@lru_cache(maxsize=4096)
def plan_quant_gemm(card: Card, gemm: QuantGemm, listed: int) -> QuantPlan:
    """`listed` is about how many tiles of `gemm.tokens` rows a list has, or 0 for no list."""
    tiling = min(
        _tilings(gemm, listed),
        key=lambda each: (_cycles(card, gemm, listed, each), each.residents),
    )
    outputs = tiling.groups * _GROUP_OUTPUTS
    if not listed and _is_better_halved(card, gemm):
        outputs = _HALVED_OUTPUTS
    bits = 8 // gemm.format.codes_per_byte
    pipeline = find_quant_pipeline(tiling.tokens, gemm.outputs, gemm.inputs, bits, gemm.in_fp8)
    sizes = (
        pipeline.stage_kib,
        min(pipeline.shared_kib, RESIDENT_KIB[tiling.residents]),
        pipeline.flight_kib,
    )
    return QuantPlan(tiling.tokens, outputs, tiling.residents, *(1024 * kib for kib in sizes))


def _tilings(gemm: QuantGemm, listed: int) -> Iterator[_Tiling]:
    most = most_tile_tokens(gemm.format, gemm.in_fp8)
    least = most if listed else 64
    for width in (each for each in _WIDTHS if least <= each <= most):
        count = ceil_div(gemm.tokens, width)
        tokens = round_up(ceil_div(gemm.tokens, count), 8) if count > 1 else gemm.tokens
        if tokens <= _WIDTHS[-2]:
            yield _Tiling(tokens, 1, 1)
        # Four bits take longer to dequantize than to read, and more warps hide some of that.
        if gemm.format.codes_per_byte == 2 and tokens <= _FEW_TOKENS:
            yield from (_Tiling(tokens, groups, 2) for groups in (1, 2))
            if tokens <= 8:  # more would leave so small a pipeline too few stages
                yield _Tiling(tokens, 1, 3)
        yield _Tiling(tokens, 2, 1)


def _is_better_halved(card: Card, gemm: QuantGemm) -> bool:
    """A long K loop, for so few outputs that half of the multiprocessors would idle."""
    if gemm.in_fp8 or gemm.group % _TILE_K or gemm.tokens > _FEW_TOKENS:
        return False
    return gemm.outputs <= min(gemm.inputs // 2, _HALVED_OUTPUTS * card.multiprocessors)


def _cycles(card: Card, gemm: QuantGemm, listed: int, tiling: _Tiling) -> float:
    """Each K tile waits for the tensor cores, for L2 or for its warps."""
    tokens, groups, residents = tiling
    width, outputs = next(each for each in _WIDTHS if each >= tokens), groups * _GROUP_OUTPUTS
    tiles = (listed or ceil_div(gemm.tokens, tokens)) * ceil_div(gemm.outputs, outputs)
    rounds = ceil_div(tiles, card.multiprocessors * residents)
    blocks = ceil_div(tiles, card.multiprocessors * rounds)  # on the busiest multiprocessor
    value_bytes = 1 if gemm.in_fp8 else 2
    loaded = _TILE_K * (tokens * value_bytes + outputs / gemm.format.codes_per_byte)
    busiest = max(2 * groups * width * value_bytes, loaded / L2_BYTES_PER_CYCLE)
    k_tile = max(blocks * busiest, _WARP_CYCLES[blocks * groups]) + _WAIT_CYCLES
    writing = _WRITE_CYCLES_PER_TOKEN * groups * width
    return rounds * (gemm.inputs / _TILE_K * k_tile + writing)
