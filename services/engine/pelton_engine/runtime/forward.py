"""The decoder with the memory that it works on: from a step's inputs to its logits and samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pelton_engine.model.decoder import Decoder
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.parameters import VOCABULARY
from pelton_engine.model.step import StepInputs, Wanted
from pelton_kernels.types import Batch, Residual


class Forward:
    def __init__(
        self, load: Loader, context: int, slots: int, rows: int, tokenizer_size: int
    ) -> None:
        """Up to `rows` rows have logits at a time. Only tokens of the tokenizer are sampled."""
        self.ops = load.ops
        self.decoder = Decoder(load, CosSinCache(context, load.device))
        self.vocab_size = load.source.spec.vocab_size
        self.tokenizer_size = tokenizer_size
        self.kv: list[Any] = []  # allocated last, from the memory that is left
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=load.device)
        self.chosen = self.last_tokens.new_zeros(rows)
        width = VOCABULARY.share(self.vocab_size)
        self.logits = torch.empty(rows, width, dtype=load.dtype, device=load.device)

    def decode(
        self, tokens: Tensor, batch: Batch, groups: Mapping[str, Any], wanted: Wanted | None
    ) -> Residual:
        step = StepInputs(tokens, self.last_tokens, batch, groups, self.kv, wanted)
        return self.decoder.forward(step)

    def project(self, stream: Residual) -> Tensor:
        logits = self.logits[: len(stream.values)]
        self.decoder.logits(stream, logits)
        return logits[:, : self.vocab_size]

    def sample(self, stream: Residual, settings: Tensor) -> None:
        """Fills the first rows of `logits` and `chosen`."""
        logits = self.project(stream)[:, : self.tokenizer_size]
        self.ops.sample(logits, settings, self.last_tokens, self.chosen[: len(settings)])
