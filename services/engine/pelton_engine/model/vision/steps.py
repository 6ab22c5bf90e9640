"""The steps of a tower's stem and projectors. Each takes the rows of one image."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pelton_engine.model.encoder.layers import load_norm, normed
from pelton_engine.model.loading.parameters import WIDTH_MULTIPLE
from pelton_engine.model.vision.patches import Patches
from pelton_engine.model.vision.spec import (
    ACROSS,
    DOWN,
    AxisPositions,
    Convolve,
    GridPositions,
    Merge,
    Normalize,
    Project,
    Standardize,
    Step,
)
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.encoder import LayerNorm
from pelton_kernels.transfer import upload
from pelton_kernels.types import Norm, Pointwise

_Run = Callable[[Tensor, Patches], Tensor]
_FUNCTIONS = {None: Pointwise.IDENTITY, "gelu": Pointwise.GELU, "gelu_tanh": Pointwise.GELU_TANH}


class Steps:
    def __init__(self, weights: ModelWeights, prefix: str, steps: Sequence[Step]) -> None:
        self._runs = [_load(weights, f"{prefix}.{i}", step) for i, step in enumerate(steps)]

    def __call__(self, x: Tensor, patches: Patches) -> Tensor:
        """x is left as it is."""
        return reduce(lambda rows, run: run(rows, patches), self._runs, x)


def _load(weights: ModelWeights, key: str, step: Step) -> _Run:
    match step:
        case Normalize():
            norm = _load_norm(weights, key, step)
            return lambda x, _: normed(weights.ops, x, norm)
        case Project():
            return _projection(weights, key, step)
        case Convolve():
            return _convolution(weights, key, step)
        case GridPositions():
            return partial(_add_grid, weights.vector(key).view(step.side, step.side, -1))
        case AxisPositions(axis_first=True):
            return partial(_add_axes, weights.vector(key).view(2, step.count, -1))
        case AxisPositions():
            return partial(_add_axes, weights.vector(key).view(step.count, 2, -1).transpose(0, 1))
        case Standardize(gain, tensors=None):
            return lambda x, _: (x.float() * gain).to(x.dtype)
        case Standardize(gain):
            scale, bias = weights.floats(key), weights.floats(f"{key}_bias")
            return lambda x, _: ((x.float() * gain - bias) * scale).to(x.dtype)
        case Merge():
            return partial(_merge, step)


def _load_norm(weights: ModelWeights, key: str, step: Normalize) -> Norm | LayerNorm:
    if step.module is None:
        return Norm(torch.ones(step.size, device=weights.loader.device), step.eps)
    if step.offset:
        return weights.norm(key, step.eps, offset=step.offset)
    return load_norm(weights, key, step.eps, step.rms)


def _projection(weights: ModelWeights, key: str, step: Project) -> _Run:
    function = _FUNCTIONS[step.activation]
    if step.inputs_first or step.inputs % WIDTH_MULTIPLE:
        matrix = weights.arranged(key, lambda w: _padded(w.T if step.inputs_first else w))
    else:
        matrix = weights.matrix(key)
    return lambda x, _: weights.ops.pointwise_gemm(_padded(x), matrix, function)


def _convolution(weights: ModelWeights, key: str, step: Convolve) -> _Run:
    matrix = weights.arranged(key, lambda filters: _padded(filters.movedim(1, -1).flatten(1)))
    frames = step.frames or 1
    return lambda x, _: weights.ops.linear(_padded(x.repeat(1, frames)), matrix)


def _padded(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % WIDTH_MULTIPLE
    return pad(rows, (0, missing)) if missing else rows


def _add_grid(table: Tensor, x: Tensor, patches: Patches) -> Tensor:
    if table.shape[:2] != patches.grid:
        rows, columns = patches.grid
        table = _stretched(_stretched(table, 0, rows), 1, columns).to(x.dtype)
    return x + table[patches.places[DOWN], patches.places[ACROSS]]


def _stretched(table: Tensor, axis: int, length: int) -> Tensor:
    """Linearly, in float32. torch's own interpolation takes a GPU as long as four layers."""
    last = table.shape[axis] - 1
    places = np.linspace(0, last, length, dtype=np.float32)
    before = places.astype(np.int32)
    after, share = np.minimum(before + 1, last), (places % 1).reshape(-1, *[1] * (2 - axis))
    words = [before, after, (1 - share).view(np.int32), share.view(np.int32)]
    firsts, seconds, *weights = upload(words, table.device)
    first_weights, second_weights = (each.view(torch.float32) for each in weights)
    result = table.index_select(axis, firsts) * first_weights
    return result.add_(table.index_select(axis, seconds) * second_weights)


def _add_axes(tables: Tensor, x: Tensor, patches: Patches) -> Tensor:
    return x + (tables[0, patches.places[ACROSS]] + tables[1, patches.places[DOWN]])


def _merge(kind: Merge, x: Tensor, patches: Patches) -> Tensor:
    blocks = x.view(len(patches.blocks), -1, x.shape[1])
    if kind is Merge.MEAN:  # one by one, since torch's order of sums follows its threads
        return (reduce(torch.add, blocks.float().unbind(1)) / blocks.shape[1]).to(x.dtype)
    return (blocks.mT if kind is Merge.INTERLEAVE else blocks).flatten(1)
