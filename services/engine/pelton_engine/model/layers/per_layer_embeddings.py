"""Embeddings that each layer has of its own, and the part that lets one into the stream."""

import math
from collections.abc import Sequence

from pelton_engine.model.layers.post_norm import load_post_norm
from pelton_engine.model.loading.loader import Loader, activation_of
from pelton_engine.model.spec import Gelu
from pelton_engine.model.step import StepInputs
from pelton_kernels.types import Norm, Residual
from pelton_kernels.weights import Weight

_BLEND = math.sqrt(0.5)  # on each of an input's two terms


class PerLayerEmbeddings:
    """Before the first layer: looks every layer's input up, and projects one from the stream."""

    def __init__(self, load: Loader) -> None:
        spec = load.source.spec
        self._ops = load.ops
        self._embedding = load.matrix("ple_embedding")
        self._scale = math.sqrt(spec.layers[0].ple_width) * _BLEND
        self._projection = load.matrix("ple_projection")
        # The projection is divided by the root of the hidden size, which only the epsilon can tell.
        self.norm = load.norm("ple_norm", spec.norm_eps * spec.hidden_size, _BLEND)
        self.matrices: Sequence[Weight] = (self._projection,)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        lookup = (step.tokens, step.last_tokens, self._embedding, self._scale, step.batch)
        looked_up = self._ops.begin_step(*lookup)
        stream.beside = (self._ops.linear(stream.values, self._projection), looked_up)


class PerLayerEmbeddingPart:
    """Adds output(gelu(gate(stream)) * input) to the stream."""

    def __init__(self, load: Loader, index: int, norm: Norm) -> None:
        width = load.source.spec.layers[index].ple_width
        self._ops = load.ops
        self._columns = slice(index * width, (index + 1) * width)
        self._norm, self._activation = norm, activation_of(Gelu())
        self._gate = load.matrix(f"{index}.ple_gate")
        self._output = load.matrix(f"{index}.ple_output")
        self._post_norm = load_post_norm(load, index, "ple")
        self.matrices: Sequence[Weight] = (self._gate, self._output)

    def __call__(self, stream: Residual, step: StepInputs) -> None:
        ops = self._ops
        projected, looked_up = (each[:, self._columns] for each in stream.beside)
        gate = ops.linear(ops.settle(stream), self._gate)
        gated = ops.gate_ple(gate, projected, looked_up, self._norm, self._activation)
        # Every rank has the whole of this part, so there is nothing to add up.
        stream.pending, stream.post_norm = ops.linear(gated, self._output), self._post_norm
