"""The one decoder: an embedding, a list of parts, and a head."""

from collections.abc import Iterator, Mapping, Sequence

from pelton_engine.model.layers.attention import attention_parts
from pelton_engine.model.layers.mlp import MlpPart
from pelton_engine.model.layers.moe import moe_part
from pelton_engine.model.layers.per_layer_embeddings import (
    PerLayerEmbeddingPart,
    PerLayerEmbeddings,
)
from pelton_engine.model.layers.recurrent import recurrent_parts
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import HiddenStates, Part, Stream
from pelton_engine.model.layers.vocabulary import Embedding, Head, NoHead
from pelton_engine.model.loading.progress import loading_layers
from pelton_engine.model.spec import EMBEDDING, Attention, GatedDeltaNet, Mamba2, Mlp, Moe
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights


class Layers:
    """Parts, in order. After the last that needs every row, only rows that need logits go on."""

    def __init__(self, parts: Sequence[Part]) -> None:
        end = 1 + max(index for index, part in enumerate(parts) if part.needs_every_row)
        self._for_every_row, self._later = parts[:end], parts[end:]

    def write_cache(self, stream: Stream, step: StepInputs) -> Stream:
        for part in self._for_every_row:
            part(stream, step)
        return stream

    def finish(self, stream: Stream, step: StepInputs) -> Stream:
        for part in self._later:
            part(stream, step)
        return stream


class Decoder:
    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        hidden_states: Mapping[int, HiddenStates] | None = None,
        image_parts: Mapping[int, Part] | None = None,
    ) -> None:
        """`hidden_states` and `image_parts` are by the index of the layer that they follow."""
        spec, self.ops, self._weights = weights.spec, weights.ops, weights
        copies = {index: [part] for index, part in (hidden_states or {}).items()}
        # The stream is kept divided by the residual scale; see `ModelSpec.stream_eps`.
        self.embedding = Embedding(weights, "embedding", spec.embedding_scale / spec.residual_scale)
        per_layer = PerLayerEmbeddings(weights) if spec.ple_width else None
        images = {index: [part] for index, part in (image_parts or {}).items()}
        parts: list[Part] = [*images.get(EMBEDDING, []), *([per_layer] if per_layer else [])]
        parts += copies.get(EMBEDDING, [])
        for index in loading_layers(len(spec.layers)):
            parts += layer_parts(weights, index, cos_sin)
            if per_layer:
                parts.append(PerLayerEmbeddingPart(weights, index, per_layer.norm))
            parts += images.get(index, [])
            parts += copies.get(index, [])
        self.layers = Layers(parts)
        self.head = (Head if spec.has_head else NoHead)(weights, self.embedding)

    def embed(self, step: StepInputs) -> Stream:
        return Stream(self.ops, self.embedding(step), step.groups)

    def forward(self, step: StepInputs) -> Stream:
        """Writes every row to the cache, and returns the stream of the rows that need logits."""
        stream = self.layers.write_cache(self.embed(step), step)
        if step.logits_rows:
            stream = stream.select(step.logits_rows)
        return self.layers.finish(stream, step)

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
            case GatedDeltaNet() | Mamba2():
                yield from recurrent_parts(weights, index, part)
            case Mlp():
                yield MlpPart(weights, index, part)
            case Moe():
                yield moe_part(weights, index, part)
