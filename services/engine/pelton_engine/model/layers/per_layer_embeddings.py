"""Embeddings that each layer has of its own, and the part that lets one into the stream."""

import math

from pelton_engine.model.layers.mlp import activation_of
from pelton_engine.model.layers.post_norm import load_post_norm
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.layers.vocabulary import Embedding
from pelton_engine.model.spec import Gelu
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.types import Norm

_BLEND = math.sqrt(0.5)  # on each of an embedding's two terms


class PerLayerEmbeddings(Part):
    """Before the first layer: looks one term up for every layer, and projects the other."""

    def __init__(self, weights: ModelWeights) -> None:
        spec = weights.spec
        scale = math.sqrt(spec.layers[0].ple_width) * _BLEND
        self._embedding = Embedding(weights, "ple_embedding", scale)
        self._projection = weights.linear("ple_projection")
        # The projection is divided by the root of the hidden size, which only the epsilon can tell.
        self.norm = weights.norm("ple_norm", spec.norm_eps * spec.hidden_size, _BLEND)

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        looked_up = self._embedding(step)
        stream.per_layer = (self._projection(stream.values, stream.batch), looked_up)


class PerLayerEmbeddingPart(Part):
    """Adds output(gelu(gate(stream)) * embedding) to the stream."""

    def __init__(self, weights: ModelWeights, index: int, norm: Norm) -> None:
        width = weights.spec.layers[index].ple_width
        self._ops = weights.ops
        self._columns = slice(index * width, (index + 1) * width)
        self._norm, self._activation = norm, activation_of(Gelu())
        self._gate = weights.linear(f"{index}.ple_gate")
        self._output = weights.linear(f"{index}.ple_output")
        self._post_norm = load_post_norm(weights, index, "ple")

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        projected, looked_up = (each[:, self._columns] for each in stream.per_layer)
        gate = self._gate(stream.settled(), stream.batch)
        gated = self._ops.gate_ple(gate, projected, looked_up, self._norm, self._activation)
        # Every rank has the whole of this part, so it needs no all-reduce.
        stream.add(self._output(gated, stream.batch), self._post_norm)
