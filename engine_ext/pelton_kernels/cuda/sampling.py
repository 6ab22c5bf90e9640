"""Choosing tokens, and their log probabilities."""

import weakref

import torch
from torch import Tensor

from pelton_kernels.cuda.native import kernels
from pelton_kernels.types import LogitsProcessors, LogProbabilities


class CudaSampling:
    def share(self, memory: Tensor) -> Tensor:
        kernels.pin(memory)
        shared = memory.view(memory.shape)
        weakref.finalize(shared, kernels.unpin, memory).atexit = False
        return shared

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        processors: LogitsProcessors | None = None,
    ) -> None:
        kernels.sample(_aligned(logits), settings, last_tokens, out, processors)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        out = LogProbabilities(
            logits.new_empty(len(logits), dtype=torch.float32),
            chosen.new_empty(len(logits), count),
            logits.new_empty(len(logits), count, dtype=torch.float32),
        )
        kernels.log_probabilities(
            _aligned(logits), chosen, out.chosen, count, out.top_ids, out.top_values
        )
        return out


def _aligned(logits: Tensor) -> Tensor:
    """The kernels read 8 logits at a time."""
    if logits.stride(0) % 8 == 0:
        return logits
    return torch.nn.functional.pad(logits, (0, -logits.shape[1] % 8))[:, : logits.shape[1]]
