"""Copies between host and device that never make the host wait for a step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pelton_kernels.types import Ints

# CUDA takes up to 64 KB of unpinned memory at once, so it need not queue behind a tier's copies.
_INLINE_WORDS = 16_000


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    """Put the arrays on the device with one copy. The tensors lie back to back."""
    words = torch.empty(sum(array.size for array in arrays), dtype=torch.int32, device=device)
    overwrite(words, arrays)
    return views_like(words, arrays)


def views_like(words: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    """Where `overwrite` puts each of them."""
    ends = accumulate(array.size for array in arrays)
    return [words[end - a.size : end].view(a.shape) for a, end in zip(arrays, ends, strict=True)]


def overwrite(words: Tensor, arrays: Sequence[Ints]) -> None:
    """Write the arrays back to back at the start of `words`."""
    size = sum(array.size for array in arrays)
    # torch does not hand out pinned memory again until the copy from it has run.
    staged = torch.empty(size, dtype=torch.int32, pin_memory=words.is_cuda and size > _INLINE_WORDS)
    np.concatenate(arrays, axis=None, out=staged.numpy())
    words[:size].copy_(staged, non_blocking=True)


class Download:
    """Tensors on their way to the host, with the values they have at this point in the queue."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.current_stream().record_event()

    def wait(self) -> list[Any]:
        """The tensors as lists."""
        return [copy.tolist() for copy in self.tensors()]

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
