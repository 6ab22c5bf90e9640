"""The one decoder: an embedding, a list of parts, and a head."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from pelton_engine.model.layers.attention import attention_parts
from pelton_engine.model.layers.deltanet import deltanet_parts
from pelton_engine.model.layers.mlp import MlpPart
from pelton_engine.model.layers.moe import moe_part
from pelton_engine.model.layers.per_layer_embeddings import (
    PerLayerEmbeddingPart,
    PerLayerEmbeddings,
)
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import HiddenStates, Part, Stream
from pelton_engine.model.layers.vocabulary import Embedding, Head
from pelton_engine.model.loading.progress import loading_layers
from pelton_engine.model.spec import Attention, GatedDeltaNet, Mlp, Moe
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights


class Decoder:
    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        hidden_states: Mapping[int, Tensor] | None = None,
    ) -> None:
        """By a layer's index, `hidden_states` takes every row of the stream after that layer."""
        spec = weights.spec
        self._weights = weights
        # The stream is kept divided by the residual scale; see `ModelSpec.stream_eps`.
        self.embedding = Embedding(weights, "embedding", spec.embedding_scale / spec.residual_scale)
        per_layer = PerLayerEmbeddings(weights) if spec.ple_width else None
        self._parts: list[Part] = [per_layer] if per_layer else []
        for index in loading_layers(len(spec.layers)):
            self._parts += layer_parts(weights, index, cos_sin)
            if per_layer:
                self._parts.append(PerLayerEmbeddingPart(weights, index, per_layer.norm))
            if hidden_states and index in hidden_states:
                self._parts.append(HiddenStates(hidden_states[index]))
        self._last_for_every_row = [part for part in self._parts if part.needs_every_row][-1]
        self.head = Head(weights, self.embedding)

    def forward(self, step: StepInputs) -> Stream:
        """Writes every row to the cache, and returns the stream of the rows that need logits."""
        stream = Stream(self._weights.ops, self.embedding(step), step.groups)
        for part in self._parts:
            part(stream, step)
            if part is self._last_for_every_row and step.logits_rows:
                stream = stream.select(step.logits_rows)
        return stream

    def is_repeatable(self, most_rows: int, most_logit_rows: int) -> bool:
        ops = self._weights.ops
        matrices = (linear.weight for linear in self._weights.linears.values())
        one_of_each_kind = {(matrix.shape, matrix.format): matrix for matrix in matrices}
        layers_are = ops.is_repeatable(list(one_of_each_kind.values()), most_rows)
        return layers_are and ops.is_repeatable([self.head.weight], most_logit_rows)


def layer_parts(weights: ModelWeights, index: int, cos_sin: CosSinCache) -> Iterator[Part]:
    for part in weights.spec.layers[index].parts:
        match part:
            case Attention():
                yield from attention_parts(weights, index, part, cos_sin)
            case GatedDeltaNet():
                yield from deltanet_parts(weights, index, part)
            case Mlp():
                yield MlpPart(weights, index, part)
            case Moe():
                yield moe_part(weights, index, part)
