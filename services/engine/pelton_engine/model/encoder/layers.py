"""The norms and projections that an encoder is made of."""

from itertools import count, takewhile

import torch
from torch import Tensor

from pelton_engine.model.weights import ModelWeights
from pelton_kernels.encoder import LayerNorm
from pelton_kernels.ops import Ops
from pelton_kernels.types import Activation, Norm, Pointwise


def load_norm(weights: ModelWeights, key: str, eps: float, rms: bool = False) -> Norm | LayerNorm:
    if rms:
        return Norm(weights.vector(key), eps)
    return LayerNorm(weights.vector(key), weights.vector(f"{key}_bias"), eps)


def normed(ops: Ops, x: Tensor, norm: Norm | LayerNorm) -> Tensor:
    if isinstance(norm, LayerNorm):
        return ops.add_layer_norm(x, None, norm)
    return ops.add_rms_norm(x, None, norm)


class Projection:
    """One GEMM. An `Activation` takes its outputs as gate and up values, in turn."""

    def __init__(self, weights: ModelWeights, key: str, activation: Activation | Pointwise) -> None:
        self._ops, self._activation = weights.ops, activation
        self.matrices = [weights.matrix(key)]

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(self._activation, Activation):
            return self._ops.gated_gemm(x, None, self.matrices[0], self._activation)
        return self._ops.pointwise_gemm(x, self.matrices[0], self._activation)


class ClippedProjection:
    """A GEMM for each module, which has bounds of its own for its inputs and its outputs."""

    def __init__(self, weights: ModelWeights, key: str, activation: Activation | Pointwise) -> None:
        self._ops, self._activation = weights.ops, activation
        keys = list(takewhile(weights.__contains__, (f"{key}.{index}" for index in count())))
        self.matrices = [weights.matrix(each) for each in keys]
        self._bounds = [weights.vector(f"{each}_bounds").unbind() for each in keys]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [
            self._ops.linear(x.clamp(*bounds[:2]), matrix).clamp_(*bounds[2:])
            for matrix, bounds in zip(self.matrices, self._bounds, strict=True)
        ]
        if isinstance(self._activation, Activation):
            return self._ops.activate(torch.stack(outputs, -1).flatten(1), self._activation)
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return self._ops.pointwise(joined, self._activation)
