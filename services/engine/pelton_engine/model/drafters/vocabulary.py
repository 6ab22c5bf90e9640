"""A drafter's embedding and head, which may be the target's."""

from typing import NamedTuple

import torch
from torch import Tensor

from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.step import FULL, StepInputs
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.types import Norm
from pelton_kernels.weights import Weight


class Target(NamedTuple):
    """What a drafter may take from the model that it drafts for."""

    embedding: Weight | None  # None where the drafter has its own
    head: Weight | None
    final_norm: Norm


class DraftVocabulary:
    def __init__(self, weights: ModelWeights, target: Target, head_tokens: Tensor | None) -> None:
        """`head_tokens` is the token of each row of a head that has only some."""
        self._ops, self._spec, self._head_tokens = weights.ops, weights.spec, head_tokens
        self._embedding = target.embedding or weights.matrix("embedding")
        self._head = target.head or weights.matrix("head")
        self._norm = weights.norm("final_norm", self._spec.norm_eps)

    def embed(self, step: StepInputs) -> Tensor:
        scale, batch = self._spec.embedding_scale, step.groups[FULL]
        return self._ops.begin_step(step.tokens, step.pending, self._embedding, scale, batch)

    def normed(self, stream: Stream) -> Tensor:
        return stream.normed(self._norm)

    def logits(self, normed: Tensor) -> Tensor:
        """Each token keeps its own column, and so the noise that the target will give it."""
        spec, logits = self._spec, self._ops.linear(normed, self._head)
        if spec.logit_scale != 1:
            logits *= spec.logit_scale
        if spec.logit_cap:
            self._ops.cap_logits(logits, spec.logit_cap)
        if self._head_tokens is None:
            return logits
        whole = logits.new_full((len(logits), spec.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._head_tokens, logits[:, : len(self._head_tokens)])
