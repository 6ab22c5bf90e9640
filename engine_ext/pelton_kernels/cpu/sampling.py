"""Choosing tokens, and their log probabilities."""

from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.types import LogitsProcessors, LogProbabilities


class CpuSampling:
    _native: Native

    def share(self, memory: Tensor) -> Tensor:
        return memory

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        processors: LogitsProcessors | None = None,
    ) -> None:
        self._native("sample", logits, settings, last_tokens, out, processors)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        return LogProbabilities(*self._native("log_probabilities", logits, chosen, count))
