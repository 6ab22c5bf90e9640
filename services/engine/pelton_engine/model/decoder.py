"""The one decoder, written against the ops."""

from torch import Tensor

from pelton_engine.model.layers.deltanet import DeltaNetPart
from pelton_engine.model.layers.parts import AttentionPart, Part, load_feed_forward, stream_eps
from pelton_engine.model.layers.per_layer_embeddings import (
    PerLayerEmbeddingPart,
    PerLayerEmbeddings,
)
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.progress import loading_layers
from pelton_engine.model.step import StepInputs
from pelton_kernels.types import Residual


def _load_mixer(load: Loader, index: int, cos_sin: CosSinCache) -> Part:
    recurs = index in load.source.spec.recurrent_mixers
    return DeltaNetPart(load, index) if recurs else AttentionPart(load, index, cos_sin)


class Decoder:
    def __init__(self, load: Loader, cos_sin: CosSinCache) -> None:
        spec, self.cos_sin = load.source.spec, cos_sin
        self._ops = load.ops
        self._embedding = load.matrix("embedding")
        self._embedding_scale = spec.embedding_scale / spec.residual_scale  # see stream_eps
        inputs = PerLayerEmbeddings(load) if spec.ple_width else None
        self._parts: list[Part] = [inputs] if inputs else []
        for index in loading_layers(len(spec.layers)):
            self._parts += _load_mixer(load, index, cos_sin), load_feed_forward(load, index)
            if inputs:
                self._parts.append(PerLayerEmbeddingPart(load, index, inputs.norm))
        self._final_norm = load.norm("final_norm", stream_eps(spec), spec.logit_scale)
        self._head = self._embedding if spec.tied_embeddings else load.matrix("head")
        self._logit_cap = spec.logit_cap

    def forward(self, step: StepInputs) -> Residual:
        """Writes every row's KV, and returns the stream of the rows that need logits."""
        lookup = (step.tokens, step.last_tokens, self._embedding, self._embedding_scale)
        stream = Residual(self._ops.begin_step(*lookup, step.batch))
        for part in self._parts:  # each layer's mixer, and then its feed-forward part
            part(stream, step)
        return stream

    def logits(self, stream: Residual, out: Tensor) -> None:
        self._ops.logits_gemm(stream, self._final_norm, self._head, out)
        if self._logit_cap:
            self._ops.cap_logits(out, self._logit_cap)

    def is_repeatable(self, most_rows: int, most_logit_rows: int) -> bool:
        matrices = (matrix for part in self._parts for matrix in part.matrices)
        one_of_each_kind = {(matrix.shape, matrix.format): matrix for matrix in matrices}
        layers_are = self._ops.is_repeatable(list(one_of_each_kind.values()), most_rows)
        return layers_are and self._ops.is_repeatable([self._head], most_logit_rows)
