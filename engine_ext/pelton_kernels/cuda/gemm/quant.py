"""Lays out and plans for matrices with a scale for each group. quant_layout.cuh has the layout."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_kernels.cuda.gemm.dense_plans import Card
from pelton_kernels.cuda.gemm.quant_plans import QuantGemm, plan_quant_gemm
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.cuda.rounding import ceil_div
from pelton_kernels.weights import FORMAT_CODES, FP8, Format, Weight, join_nibbles, split_nibbles

_STRIP_ROWS = 16
_ROWS_AT_ONCE = 4096  # bounds the copies that laying out makes
_TILE_TOKENS = (8, 16, 32, 64)
_MOST_WARPS = 8
_SHARED_BYTES = 96 * 1024
_PIECE_INPUTS = 64  # of 4-bit weights
_NVFP4_SCALES_GROW, _NVFP4_WEIGHTS_SHRINK = 2.0**119, 2.0**7


class QuantSm80Plan(NamedTuple):
    """See launchers.h."""

    most_rows: int
    tile_tokens: int
    warps: int
    shared_bytes: int


def fields(weight: Weight) -> tuple[object, ...]:
    """As the binding takes a matrix that is laid out."""
    return (
        weight.values,
        weight.scales,
        FORMAT_CODES[weight.format],
        weight.group,
        weight.row_scales,
    )


def lay_out(weight: Weight) -> Weight:
    """The values keep their shape. The scales become the records, which take in the zeros."""
    if weight.format is Format.NVFP4:
        return _lay_out_nvfp4(weight)
    pieces = _all_pieces(weight.values, weight.format)
    by_strip = (
        part.reshape(-1, _STRIP_ROWS, part.shape[1]).mT.contiguous().view(torch.uint8)
        for part in (weight.scales, weight.zeros)
        if part is not None
    )
    return replace(weight, values=pieces, scales=torch.cat(list(by_strip), dim=2), zeros=None)


def _lay_out_nvfp4(weight: Weight) -> Weight:
    """No byte of a record means 0, so a group with that scale gets codes of 0."""
    assert weight.scales is not None and weight.row_scales is not None
    grown = weight.scales.view(FP8).bfloat16() * _NVFP4_SCALES_GROW
    codes = weight.values.view(*grown.shape, -1) * (grown != 0)[..., None]
    # A row is (strip, lane // 4, one of the lane's two), and a scale is (piece, word, step).
    scales = (grown.view(torch.int16) >> 4).byte().view(len(grown) // _STRIP_ROWS, 8, 2, -1, 2, 2)
    return replace(
        weight,
        values=_all_pieces(codes.flatten(1), weight.format),
        scales=scales.permute(0, 3, 1, 4, 2, 5).flatten(2),
        group=_PIECE_INPUTS,
        row_scales=weight.row_scales * _NVFP4_WEIGHTS_SHRINK,
    )


def _all_pieces(values: Tensor, format: Format) -> Tensor:
    pieces = torch.empty_like(values)
    for first in range(0, len(pieces), _ROWS_AT_ONCE):
        rows = values[first : first + _ROWS_AT_ONCE]
        pieces[first : first + len(rows)] = _pieces(rows, format).reshape(rows.shape)
    return pieces


def _pieces(rows: Tensor, format: Format) -> Tensor:
    # A row is (strip, lane // 4, one of the lane's two), and a column is
    # (piece, step, half of the step, lane % 4, one of a pair).
    strips = len(rows) // _STRIP_ROWS
    if format.codes_per_byte == 1:
        return rows.view(strips, 8, 2, -1, 2, 2, 4, 2).permute(0, 3, 1, 6, 4, 2, 5, 7)
    codes = split_nibbles(rows).view(strips, 8, 2, -1, 4, 2, 4, 2)
    nibbles = join_nibbles(codes.permute(0, 3, 1, 6, 4, 7, 5, 2))
    if format is Format.INT4_GROUPS:
        return nibbles
    places, by_word = _e2m1_places(rows.device), nibbles.reshape(-1, 4)
    words = places[0][by_word[:, 0].int()]
    for byte in range(1, 4):
        words |= places[byte][by_word[:, byte].int()]
    return words.view(torch.uint8)


@cache
def _e2m1_places(device: torch.device) -> Tensor:
    """[4, 256]: where each byte of a word of nibbles has its bits for `tiny_e2m1_pair`."""
    pairs = [[bit + 3 * pair for bit in (6, 7, 8, 15)] for pair in range(3)] + [[3, 4, 0, 1]]
    places = torch.tensor(
        [[(bit + half) % 32 for bit in pair] for half in (0, 16) for pair in pairs]
    )
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << places.view(4, 1, 8)).sum(-1).to(device, torch.int32)


def dequantized(weight: Weight) -> Tensor:
    """But for its row scales."""
    if not weight.group:
        return weight.values
    out = empty(*weight.shape)
    kernels.dequantize(fields(weight), out)
    return out


def gathered(x: Tensor, weight: Weight) -> Tensor:
    """The inputs, as the matrix's columns take them."""
    if weight.order is None:
        return x
    rows = x.shape[0]
    out = x.new_empty(rows, weight.shape[1])
    kernels.gather_inputs(x, weight.order, None, rows, out)
    return out


def plan(
    card: Card, weight: Weight, rows: int, listed: int = 0, experts: int = 1
) -> tuple[int, ...]:
    """For so many rows, or for a list of about so many tiles that each have up to so many."""
    outputs, inputs = weight.shape
    outputs //= experts
    if not card.hopper:
        return _divide(card, outputs, rows, listed or 1)
    gemm = QuantGemm(rows, outputs, inputs, weight.format, weight.group, weight.quantizes_inputs)
    return plan_quant_gemm(card, gemm, listed)


@lru_cache(maxsize=4096)
def _divide(card: Card, outputs: int, rows: int, tiles: int) -> QuantSm80Plan:
    """Gives each multiprocessor about as many warps."""
    tokens = next((size for size in _TILE_TOKENS if size >= rows), _TILE_TOKENS[-1])
    is_widest = tokens == _TILE_TOKENS[-1]  # its warps take two strips, and twice the registers
    across = ceil_div(outputs, _STRIP_ROWS * (2 if is_widest else 1))
    each = ceil_div(across * ceil_div(rows, tokens) * tiles, card.multiprocessors)
    blocks = ceil_div(each, _MOST_WARPS)
    sharing = 1 if is_widest else min(blocks, 2)
    warps = min(across, ceil_div(each, blocks))
    return QuantSm80Plan(rows, tokens, warps, _SHARED_BYTES // sharing)
