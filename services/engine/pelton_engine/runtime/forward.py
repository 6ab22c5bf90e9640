"""One forward pass: from a step's inputs on the device to its logits and sampled tokens."""

import torch
from torch import Tensor

from pelton_engine.model.decoder import Decoder
from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.loading.parameters import VOCABULARY
from pelton_engine.model.weights import ModelWeights
from pelton_engine.runtime.batch import DeviceBatch
from pelton_engine.runtime.sampling.sampler import Sampler


class Forward:
    def __init__(
        self, weights: ModelWeights, decoder: Decoder, sampler: Sampler, most_logit_rows: int
    ) -> None:
        self.decoder, self.sampler, self.most_logit_rows = decoder, sampler, most_logit_rows
        self._width, loader = decoder.head.width, weights.loader
        shape = (most_logit_rows, VOCABULARY.share(self._width))
        self._logits = torch.empty(shape, dtype=loader.dtype, device=loader.device)
        self.tokens = sampler.pending.sampled

    def run(self, batch: DeviceBatch) -> None:
        self.sample(self.decoder.forward(batch.inputs), batch.settings)

    def sample(self, stream: Stream, settings: Tensor) -> None:
        """Fills the first rows of `logits` and `tokens`."""
        self.sampler.sample(self.project(stream), settings, self.tokens[: len(settings)])

    def project(self, stream: Stream) -> Tensor:
        rows = len(stream.values)
        self.decoder.head(stream, self._logits[:rows])
        return self.logits(rows)

    def logits(self, rows: int) -> Tensor:
        return self._logits[:rows, : self._width]
