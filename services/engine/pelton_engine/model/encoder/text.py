"""A model such as BERT: from packed texts to one row of features for each."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from pelton_engine.model.encoder.encoder import Encoder
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.weights import ModelWeights
from pelton_kernels.encoder import LayerNorm
from pelton_kernels.types import Ints, Pointwise, count_up

Words = TypeVar("Words", Ints, Tensor)


class Texts(NamedTuple):
    """Back to back, on the host. All but `tokens` have an entry for each text."""

    tokens: Ints
    lengths: Ints
    second_starts: Ints  # the position from which tokens are of the second type
    skipped: Ints  # leading tokens that are not pooled


class Inputs(NamedTuple, Generic[Words]):
    """Zeros can pad each of them."""

    tokens: Words
    places: Words  # each row's line in the table of token types and positions
    items: Words  # the plan for attention
    first_rows: Words  # of those that each text pools
    last_rows: Words


class TextEncoder:
    def __init__(self, weights: ModelWeights, spec: TextEncoderSpec, pooling: str) -> None:
        self._ops, self._spec, self._pooling = weights.ops, spec, pooling
        self._words = weights.vector("word_embedding")
        places = weights.floats("token_type_embedding")[:, None] + weights.floats(
            "position_embedding"
        )
        self._places = places.flatten(0, 1).to(self._words.dtype)
        vectors = map(weights.vector, ("embedding_norm", "embedding_norm_bias"))
        self._norm = LayerNorm(next(vectors), next(vectors), spec.encoder.norm_eps)
        self._encoder = Encoder(weights, spec.encoder, "encoder")
        self._pooler = weights.matrix("pooler") if spec.scorer else None

    def is_repeatable(self, most_rows: int) -> bool:
        """The pooler has the shape of attention's output."""
        return self._encoder.is_repeatable(most_rows)

    def plan_room(self, rows: int) -> int:
        return len(self._encoder.plan_on_host(np.ones(rows, np.int32)))

    def lay_out(self, texts: Texts) -> Inputs[Ints]:
        spec, (tokens, lengths, second_starts, skipped) = self._spec, texts
        firsts = lengths.cumsum(dtype=np.int32) - lengths
        places = positions = count_up(np.zeros_like(lengths), lengths)
        if spec.padding_id is not None:
            counts = tokens != spec.padding_id
            counted = counts.cumsum(dtype=np.int32)
            places = (
                counted - (counted - counts)[firsts].repeat(lengths)
            ) * counts + spec.padding_id
        if spec.token_types > 1:
            is_second = positions >= second_starts.repeat(lengths)
            places = places + is_second * np.int32(spec.stored_positions)
        skipped = lengths - 1 if self._pooling == "lasttoken" else np.minimum(skipped, lengths - 1)
        items = self._encoder.plan_on_host(lengths)
        return Inputs(tokens, places, items, firsts + skipped, firsts + lengths - 1)

    def __call__(self, inputs: Inputs[Tensor]) -> Tensor:
        ops = self._ops
        words = ops.take_rows(self._words, inputs.tokens)
        x = ops.add_layer_norm(words, ops.take_rows(self._places, inputs.places), self._norm, False)
        if self._pooling == "mean":
            return ops.mean_rows(
                self._encoder(x, inputs.items), inputs.first_rows, inputs.last_rows
            )
        x = self._encoder(x, inputs.items, kept_rows=inputs.first_rows)
        return ops.pointwise_gemm(x, self._pooler, Pointwise.TANH) if self._pooler else x
