"""A model such as BERT, as plain data: embeddings, an encoder, and perhaps a head that scores."""

from dataclasses import dataclass

from pelton_engine.model.encoder.parameters import (
    encoder_parameters,
    linear_parameters,
    norm_parameters,
)
from pelton_engine.model.encoder.spec import EncoderSpec
from pelton_engine.model.loading.parameters import Table, whole
from pelton_engine.model.names import Names
from pelton_engine.model.spec import Layer, ModelSpec


@dataclass(frozen=True, slots=True)
class TextEncoderSpec:
    encoder: EncoderSpec
    vocab_size: int
    stored_positions: int
    token_types: int
    names: Names  # only how the stored ones are respelt, and which are unused
    scorer: tuple[str, str] | None = None  # the modules of score = second(tanh(first(x)))
    padding_id: int | None = None  # if set, it takes this position, and others count on from it

    @property
    def positions(self) -> int:
        """That a text may have."""
        return self.stored_positions - (0 if self.padding_id is None else self.padding_id + 1)

    def context(self, *limits: int | None) -> int:
        return min([self.positions, *filter(None, limits)])

    @property
    def outline(self) -> ModelSpec:
        """What reading a checkpoint needs to know of any model."""
        hidden_size, layers = self.encoder.hidden_size, (Layer(None, None),) * self.encoder.layers
        sizes = (hidden_size, self.vocab_size, self.positions)
        return ModelSpec(*sizes, layers, self.encoder.norm_eps, False, names=self.names)

    @property
    def table(self) -> Table:
        hidden = self.encoder.hidden_size
        rows = {
            "word": self.vocab_size,
            "position": self.stored_positions,
            "token_type": self.token_types,
        }
        table = {
            f"{kind}_embedding": whole(f"embeddings.{kind}_embeddings.weight", (count, hidden))
            for kind, count in rows.items()
        }
        table |= norm_parameters("embedding_norm", "embeddings.LayerNorm", hidden)
        if self.scorer:
            table |= linear_parameters("pooler", self.scorer[0], hidden, hidden)
            table |= linear_parameters("score", self.scorer[1], 1, hidden)
        return table | encoder_parameters(self.encoder, "encoder")
