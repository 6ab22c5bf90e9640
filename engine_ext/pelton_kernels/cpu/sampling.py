"""Choosing tokens, and their log probabilities."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.reference.sampling import ReferenceSampling
from pelton_kernels.types import LogProbabilities


class CpuSampling(ReferenceSampling):
    """Masks are already in this device's memory, so the reference fetches them."""

    _native: Native

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        self._native("sample", logits, settings, last_tokens, out, allowed)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        return LogProbabilities(*self._native("log_probabilities", logits, chosen, count))
