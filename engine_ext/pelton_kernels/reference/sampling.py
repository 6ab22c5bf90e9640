"""The definition of sampling: Gumbel-max over the tokens that pass the filters.

The noise is a function of (seed, position, token ID), so a seed means the same in any batch.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pelton_kernels.fence import fence
from pelton_kernels.types import SAMPLING_ROW, BitmaskBuffer, LogProbabilities

_MASK64 = 2**64 - 1


class ReferenceSampling:
    def share(self, memory: Tensor) -> Tensor:
        return memory

    def fetch_masks(
        self, bitmasks: BitmaskBuffer, wanted: Tensor, patience: float
    ) -> tuple[Tensor, Tensor]:
        table = wanted.cpu().numpy()  # in torch, so small a copy would wake its threads
        late = (bitmasks.stamps.numpy()[table[:, 0]] != table[:, 1:]).any(axis=1)
        fence()
        masks = bitmasks.masks.numpy()[table[:, 0]]
        return torch.from_numpy(masks).to(wanted.device), torch.from_numpy(late).to(wanted.device)

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        rows = settings.cpu().numpy().reshape(-1).view(SAMPLING_ROW)
        values = logits.cpu().double().numpy()
        if allowed is not None:
            bits = np.unpackbits(allowed.cpu().numpy().view(np.uint8), axis=1, bitorder="little")
            values = np.where(bits[:, : values.shape[1]], values, -np.inf)
        for index, row in enumerate(rows):
            last_tokens[int(row["slot"])] = out[index] = _choose(values[index], row)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        values = logits.float().log_softmax(1)
        ranked = logits if count else logits[:, :0]
        top = ranked.argsort(dim=1, descending=True, stable=True)[:, :count]
        picked = values.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0]
        return LogProbabilities(picked, top.int(), values.gather(1, top))


def _choose(logits: NDArray[np.float64], row: np.void) -> int:
    peak = logits.max()
    if not np.isfinite(peak):
        return -1
    temperature = float(row["temperature"])
    if temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits - peak) / temperature)
    floor = -np.inf  # every filter is a threshold, so equal logits stay or go together
    if 0 < row["top_k"] < len(logits):
        floor = np.sort(logits)[-row["top_k"]]
    if row["top_p"] < 1:
        order = np.argsort(-logits)[: np.count_nonzero(logits >= floor)]
        mass = weights[order].cumsum()
        floor = logits[order[np.searchsorted(mass, float(row["top_p"]) * mass[-1])]]
    kept = (logits >= floor) & (weights >= row["min_p"])
    noise = _gumbel(int(row["seed"]), int(row["position"]), len(logits))
    return int(np.where(kept, logits + temperature * noise, -np.inf).argmax())


def _gumbel(seed: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    key = _mix64(_mix64(seed) + position)
    tokens = np.arange(vocab_size, dtype=np.uint32)
    bits = _mix32(_mix32(tokens + np.uint32(key & 0xFFFFFFFF)) ^ np.uint32(key >> 32))
    noise: NDArray[np.float64] = -np.log(-np.log1p(-(bits + 0.5) / 2**32))
    return noise


def _mix64(x: int) -> int:
    """SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK64
    return x ^ (x >> 31)


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))
