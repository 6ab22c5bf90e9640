"""How a quantized GEMM is tiled on Hopper. Only `k_splits` changes a bit of its result."""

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
_SPLIT_INPUTS = 4096  # with fewer, keeping the first half's sums would slow prefill too much
_MOST_PAIRED_TOKENS = 128
_EXCHANGE_CYCLES = 500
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
    cluster: int = 1


class QuantPlan(NamedTuple):
    """See launchers.h."""

    tile_tokens: int
    tile_outputs: int
    residents: int
    stage_bytes: int
    shared_bytes: int
    flight_bytes: int
    splits: int = 1
    cluster: int = 1
    ahead_bytes: int = 0
    ahead_rate: int = 0


def most_tile_tokens(format: Format, in_fp8: bool = False) -> int:
    """Beside more rows of bf16, whole bytes of weights would leave the pipeline only two stages."""
    return _WIDTHS[-1] if in_fp8 or format.codes_per_byte == 2 else _WIDTHS[-2]


def k_splits(gemm: QuantGemm, listed: int) -> int:
    """A 4-bit down projection would wait on its K loop. The tokens must play no part in this."""
    is_long = gemm.inputs >= max(2 * gemm.outputs, _SPLIT_INPUTS)
    return 2 if is_long and gemm.format.codes_per_byte == 2 and not listed else 1


@lru_cache(maxsize=4096)
def plan_quant_gemm(card: Card, gemm: QuantGemm, listed: int) -> QuantPlan:
    """`listed` is about how many tiles of `gemm.tokens` rows a list has, or 0 for no list."""
    tilings, splits = list(_tilings(gemm, listed)), k_splits(gemm, listed)
    if splits > 1:
        tilings += [each._replace(cluster=2) for each in tilings if _can_pair(card, gemm, each)]
    tiling = min(tilings, key=lambda each: (_cycles(card, gemm, listed, each), each.residents))
    outputs = tiling.groups * _GROUP_OUTPUTS
    if not listed and _is_better_halved(card, gemm):
        outputs = _HALVED_OUTPUTS
    bits = 8 // gemm.format.codes_per_byte
    pipeline = find_quant_pipeline(tiling.tokens, gemm.outputs, gemm.inputs, bits, gemm.in_fp8)
    return QuantPlan(
        tiling.tokens,
        outputs,
        tiling.residents,
        1024 * pipeline.stage_kib,
        1024 * min(pipeline.shared_kib, RESIDENT_KIB[tiling.residents]),
        1024 * pipeline.flight_kib,
        splits,
        tiling.cluster,
        2**20 * pipeline.ahead_mib,
        pipeline.ahead_rate,
    )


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


def _tiles(gemm: QuantGemm, listed: int, tiling: _Tiling) -> int:
    rows = listed or ceil_div(gemm.tokens, tiling.tokens)
    return rows * ceil_div(gemm.outputs, tiling.groups * _GROUP_OUTPUTS)


def _can_pair(card: Card, gemm: QuantGemm, tiling: _Tiling) -> bool:
    """Two blocks take a split each of one tile, and of no other."""
    is_one_wave = _tiles(gemm, 0, tiling) <= card.multiprocessors * tiling.residents // 2
    return is_one_wave and tiling.tokens <= _MOST_PAIRED_TOKENS and tiling.residents <= 2


def _is_better_halved(card: Card, gemm: QuantGemm) -> bool:
    """A long K loop, for so few outputs that half of the multiprocessors would idle."""
    is_8_bit = gemm.format.codes_per_byte == 1 and not gemm.in_fp8
    if not is_8_bit or gemm.group % _TILE_K or gemm.tokens > _FEW_TOKENS:
        return False
    return gemm.outputs <= min(gemm.inputs // 2, _HALVED_OUTPUTS * card.multiprocessors)


def _cycles(card: Card, gemm: QuantGemm, listed: int, tiling: _Tiling) -> float:
    """Each K tile waits for the tensor cores, for L2 or for its warps."""
    tokens, groups, residents, cluster = tiling
    width, outputs = next(each for each in _WIDTHS if each >= tokens), groups * _GROUP_OUTPUTS
    tiles = _tiles(gemm, listed, tiling) * cluster
    rounds = ceil_div(tiles, card.multiprocessors * residents)
    blocks = ceil_div(tiles, card.multiprocessors * rounds)  # on the busiest multiprocessor
    value_bytes = 1 if gemm.in_fp8 else 2
    loaded = _TILE_K * (tokens * value_bytes + outputs / gemm.format.codes_per_byte)
    busiest = max(2 * groups * width * value_bytes, loaded / L2_BYTES_PER_CYCLE)
    k_tile = max(blocks * busiest, _WARP_CYCLES[blocks * groups]) + _WAIT_CYCLES
    writing = _WRITE_CYCLES_PER_TOKEN * groups * width + _EXCHANGE_CYCLES * (cluster - 1)
    return rounds * (gemm.inputs / _TILE_K / cluster * k_tile + writing)
