"""The drafters that make one draft a pass.

The row at position p takes the token at p + 1, and features of position p: the target's hidden
states, or else the drafter's own from the pass before. It predicts the token at p + 2.
"""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from pelton_engine.model.decoder import Decoder, Layers, layer_parts
from pelton_engine.model.drafters.spec import Assistant, Eagle3
from pelton_engine.model.drafters.vocabulary import DraftVocabulary, Target
from pelton_engine.model.layers.attention import QkvPart
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.loading.parameters import VOCABULARY
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights


class Chain(Protocol):
    def features(self, hidden: Tensor) -> Tensor:
        """From the target's hidden states, side by side."""

    def write_cache(self, features: Tensor, step: StepInputs) -> Stream: ...

    def finish(self, stream: Stream, step: StepInputs) -> tuple[Tensor, Tensor]:
        """The features for the next pass, and the logits."""


class SmallModelChain:
    """It has no features. It sees each token one position early, and so never the first."""

    def __init__(self, weights: ModelWeights, cos_sin: CosSinCache) -> None:
        self._decoder = Decoder(weights, cos_sin)
        self._width = VOCABULARY.share(weights.spec.vocab_size)

    def features(self, hidden: Tensor) -> Tensor:
        return hidden

    def write_cache(self, features: Tensor, step: StepInputs) -> Stream:
        return self._decoder.layers.write_cache(self._decoder.embed(step), step)

    def finish(self, stream: Stream, step: StepInputs) -> tuple[Tensor, Tensor]:
        logits = stream.values.new_empty(len(stream.values), self._width)
        self._decoder.head(self._decoder.layers.finish(stream, step), logits)
        return stream.values, logits


class MtpChain:
    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        target: Target,
        vocabulary: DraftVocabulary,
    ) -> None:
        self._ops, self._vocabulary, self._target_norm = weights.ops, vocabulary, target.final_norm
        self._embedding_norm = weights.norm("embedding_norm", weights.spec.norm_eps)
        self._hidden_norm = weights.norm("hidden_norm", weights.spec.norm_eps)
        self._fc = weights.matrix("fc")
        self._layers = Layers(_all_parts(weights, cos_sin))

    def features(self, hidden: Tensor) -> Tensor:
        return self._ops.add_rms_norm(hidden, None, self._target_norm)

    def write_cache(self, features: Tensor, step: StepInputs) -> Stream:
        ops = self._ops
        embeddings = ops.add_rms_norm(self._vocabulary.embed(step), None, self._embedding_norm)
        both = torch.cat([embeddings, ops.add_rms_norm(features, None, self._hidden_norm)], dim=1)
        return self._layers.write_cache(Stream(ops, ops.linear(both, self._fc), step.groups), step)

    def finish(self, stream: Stream, step: StepInputs) -> tuple[Tensor, Tensor]:
        normed = self._vocabulary.normed(self._layers.finish(stream, step))
        return normed, self._vocabulary.logits(normed)


class Eagle3Chain:
    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        method: Eagle3,
        vocabulary: DraftVocabulary,
    ) -> None:
        self._ops, self._vocabulary, self._norms_output = (
            weights.ops,
            vocabulary,
            method.norms_output,
        )
        keys = [key for key in weights.loader.source.table if key.startswith("fc_norm.")]
        self._input_norms = [weights.norm(key, weights.spec.norm_eps) for key in keys]
        self._fc = weights.matrix("fc")
        qkv, *parts = _all_parts(weights, cos_sin)
        assert isinstance(qkv, QkvPart)
        self._layers = Layers([_WideQkvPart(weights, qkv, method.norms_residual), *parts])

    def features(self, hidden: Tensor) -> Tensor:
        if norms := self._input_norms:
            pieces = zip(hidden.chunk(len(norms), dim=1), norms, strict=True)
            normed = [self._ops.add_rms_norm(x.contiguous(), None, norm) for x, norm in pieces]
            hidden = torch.cat(normed, dim=1)
        return self._ops.linear(hidden, self._fc)

    def write_cache(self, features: Tensor, step: StepInputs) -> Stream:
        stream = Stream(self._ops, features, step.groups, mixed=self._vocabulary.embed(step))
        return self._layers.write_cache(stream, step)

    def finish(self, stream: Stream, step: StepInputs) -> tuple[Tensor, Tensor]:
        normed = self._vocabulary.normed(self._layers.finish(stream, step))
        return normed if self._norms_output else stream.values, self._vocabulary.logits(normed)


class _WideQkvPart(Part):
    """It reads the embedding, which comes as the stream's `mixed`, beside the stream."""

    needs_every_row = True

    def __init__(self, weights: ModelWeights, qkv: QkvPart, norms_residual: bool) -> None:
        self._qkv, self._norms_residual = qkv, norms_residual
        self._hidden_norm = weights.norm("hidden_norm", weights.spec.norm_eps)

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        embeddings = stream.ops.add_rms_norm(stream.take_mixed(), None, self._qkv.norm)
        hidden = stream.normed(self._hidden_norm)
        both = replace(stream, values=torch.cat([embeddings, hidden], dim=1))
        stream.mixed = self._qkv.project(both, None, step)
        if self._norms_residual:
            stream.values = hidden


class AssistantChain:
    """It keeps no KV, so only the rows that draft pass it. Every pass is at the same position."""

    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        target: Target,
        vocabulary: DraftVocabulary,
        clusters: "Clusters | None",
    ) -> None:
        self._ops, self._vocabulary, self._target_norm = weights.ops, vocabulary, target.final_norm
        self._into, self._back = weights.matrix("pre_projection"), weights.matrix("post_projection")
        self._parts = _all_parts(weights, cos_sin)
        self._clusters = clusters

    def features(self, hidden: Tensor) -> Tensor:
        return self._ops.add_rms_norm(hidden, None, self._target_norm)

    def forward(self, features: Tensor, step: StepInputs) -> tuple[Tensor, Tensor]:
        """The features for the next pass, and the logits."""
        both = torch.cat([self._vocabulary.embed(step), features], dim=1)
        stream = Stream(self._ops, self._ops.linear(both, self._into), step.groups)
        for part in self._parts:
            part(stream, step)
        normed = self._vocabulary.normed(stream)
        logits = self._vocabulary.logits(normed)
        if self._clusters:
            self._clusters.mask(normed, logits)
        return self._ops.linear(normed, self._back), logits


class Clusters:
    """The vocabulary in equal clusters. A row chooses among the tokens of its likeliest few."""

    def __init__(self, weights: ModelWeights, method: Assistant, ordering: Tensor) -> None:
        """`ordering` lists the tokens, cluster by cluster."""
        self._ops, self._method = weights.ops, method
        self._centroids = weights.small_linear("centroids").weight
        self._of_tokens = ordering.argsort() // (len(ordering) // method.clusters)

    def mask(self, normed: Tensor, logits: Tensor) -> None:
        scores = self._ops.linear(normed, self._centroids)[:, : self._method.clusters]
        is_out = scores < scores.topk(self._method.chosen_clusters).values[:, -1:]
        logits[:, : len(self._of_tokens)].masked_fill_(is_out[:, self._of_tokens], -torch.inf)


def _all_parts(weights: ModelWeights, cos_sin: CosSinCache) -> list[Part]:
    layers = range(len(weights.spec.layers))
    return [part for index in layers for part in layer_parts(weights, index, cos_sin)]
