"""The sizes of the models that are measured."""

from dataclasses import dataclass

BF16_BYTES = 2


@dataclass(frozen=True, slots=True)
class Shape:
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    tied_embeddings: bool
    vocab_size: int = 128_256

    @property
    def projection_parameters(self) -> int:
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden_size * (attention + 3 * self.mlp_size)

    @property
    def step_bytes(self) -> int:
        """The weights that every step reads: the projections and the head."""
        return BF16_BYTES * (self.projection_parameters + self.vocab_size * self.hidden_size)

    @property
    def kv_bytes(self) -> int:
        """Of one token."""
        return BF16_BYTES * 2 * self.layers * self.kv_heads * self.head_size

    def prompt_flops(self, tokens: int) -> int:
        causal_attention = 2 * tokens**2 * self.layers * self.query_heads * self.head_size
        return 2 * tokens * self.projection_parameters + causal_attention


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, 64, tied_embeddings=True),
    "3B": Shape(28, 3072, 8192, 24, 8, 128, tied_embeddings=True),
    "8B": Shape(32, 4096, 14336, 32, 8, 128, tied_embeddings=False),
    "tiny": Shape(2, 128, 256, 2, 1, 64, tied_embeddings=True),  # tests the benchmark on a CPU
}
