"""How a product with a packed matrix is divided on Hopper. No choice here changes a bit of it."""

from functools import lru_cache
from typing import NamedTuple

from pelton_kernels.cuda.projection_plans import L2_BYTES_PER_CYCLE, Card
from pelton_kernels.cuda.rounding import ceil_div, round_up
from pelton_kernels.cuda.tunings import find_strip_ring
from pelton_kernels.weights import Format

_WIDTHS = (16, 32, 64, 128, 256)  # the tokens that a kernel's wgmma takes
_GROUP_OUTPUTS = 64  # of one warpgroup; a block has up to two
_TURN_INPUTS = 128
_WARP_CYCLES = {1: 230, 2: 370}  # in a turn, to read and widen the weights; by warpgroups
_WAIT_CYCLES = 50  # in a turn
_WRITE_CYCLES_PER_TOKEN = 8  # for each warpgroup


class StripProduct(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    format: Format
    in_fp8: bool


class StripPlan(NamedTuple):
    """See launchers.h."""

    tile_tokens: int
    tile_outputs: int
    stage_bytes: int
    shared_bytes: int
    flight_bytes: int


def most_tile_tokens(format: Format, in_fp8: bool = False) -> int:
    """Beside more rows of bf16, whole bytes of weights would leave the ring only two stages."""
    return _WIDTHS[-1] if in_fp8 or format.codes_per_byte == 2 else _WIDTHS[-2]


@lru_cache(maxsize=4096)
def plan_strips(card: Card, product: StripProduct, listed: int) -> StripPlan:
    """`listed` is about how many tiles of `product.tokens` rows a list has, or 0 for no list."""
    most = most_tile_tokens(product.format, product.in_fp8)
    widths = [most] if listed else [width for width in _WIDTHS if 64 <= width <= most]
    tilings = [
        (tokens, groups)
        for tokens in (_evened_out(product.tokens, width) for width in widths)
        for groups in (1, 2)
        if groups == 2 or tokens <= _WIDTHS[-2]
    ]
    tokens, groups = min(tilings, key=lambda each: _cycles(card, product, listed, *each))
    ring = find_strip_ring(tokens, product.outputs, product.inputs, product.in_fp8)
    sizes = (ring.stage_kib, ring.shared_kib, ring.flight_kib)
    return StripPlan(tokens, groups * _GROUP_OUTPUTS, *(1024 * kib for kib in sizes))


def _evened_out(tokens: int, most: int) -> int:
    return tokens if tokens <= most else round_up(ceil_div(tokens, ceil_div(tokens, most)), 8)


def _cycles(card: Card, product: StripProduct, listed: int, tokens: int, groups: int) -> float:
    """Each turn waits for the tensor cores, for L2 or for its warps."""
    width, outputs = next(each for each in _WIDTHS if each >= tokens), groups * _GROUP_OUTPUTS
    value_bytes = 1 if product.in_fp8 else 2
    loaded = _TURN_INPUTS * (tokens * value_bytes + outputs / product.format.codes_per_byte)
    turn = max(2 * groups * width * value_bytes, loaded / L2_BYTES_PER_CYCLE, _WARP_CYCLES[groups])
    turns = product.inputs / _TURN_INPUTS
    tile = turns * (turn + _WAIT_CYCLES) + _WRITE_CYCLES_PER_TOKEN * groups * width
    tiles = (listed or ceil_div(product.tokens, tokens)) * ceil_div(product.outputs, outputs)
    return tile * ceil_div(tiles, card.multiprocessors)
