"""The MLP."""

import math

from torch import Tensor

from pelton_engine.model.layers.post_norm import load_post_norm
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.spec import Gating, Gelu, Mlp, SquaredRelu, Swish
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.types import Activation, Norm, Pointwise


class MlpPart(Part):
    def __init__(self, weights: ModelWeights, index: int, mlp: Mlp) -> None:
        self.norm = weights.norm(f"{index}.feed_forward_norm", weights.spec.stream_eps)
        self._gate_up = weights.linear(f"{index}.gate_up")
        self._activation = mlp_activation(mlp.gating)
        self._down = weights.linear(f"{index}.down")
        self.post_norm = load_post_norm(weights, index, "feed_forward")

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        self._down.add_to(stream, self._activated(stream, self.norm), self.post_norm)

    def result(self, stream: Stream) -> Tensor:
        """This rank's share of what it would add."""
        return self.result_of(stream, self.norm)

    def result_of(self, stream: Stream, norm: Norm | None) -> Tensor:
        return self._down(self._activated(stream, norm), stream.batch)

    def _activated(self, stream: Stream, norm: Norm | None) -> Tensor:
        return self._gate_up.activated(stream, norm, self._activation)


def mlp_activation(gating: Gating) -> Activation | Pointwise:
    return Pointwise.SQUARED_RELU if isinstance(gating, SquaredRelu) else activation_of(gating)


def activation_of(gating: Swish | Gelu) -> Activation:
    if isinstance(gating, Swish):
        return Activation(gating.slope, 0.0, gating.limit, gating.up_shift)
    slope = math.sqrt(8 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2x)
    return Activation(slope, 0.044715 * slope)
