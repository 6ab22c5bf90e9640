"""The definition of sampling: Gumbel-max over the tokens that pass the filters.

The noise is a function of (seed, position, token ID), so a seed means the same in any batch.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pelton_kernels.fence import fence
from pelton_kernels.types import LATE, NOT_FINITE, SAMPLING_ROW, LogitsProcessors, LogProbabilities

_MASK64 = 2**64 - 1


class ReferenceSampling:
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
        rows = settings.cpu().numpy().reshape(-1).view(SAMPLING_ROW)
        for index, (values, row) in enumerate(zip(logits.cpu().float().numpy(), rows, strict=True)):
            processed = _process(values.copy(), row, processors) if processors else values
            token = LATE if processed is None else _choose(processed.astype(np.float64), row)
            last_tokens[int(row["slot"])] = out[index] = token
            if processors and row["has_penalties"]:
                processors.histories[int(row["slot"]), int(row["position"])] = max(token, 0)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        values = logits.float().log_softmax(1)
        ranked = logits if count else logits[:, :0]
        top = ranked.argsort(dim=1, descending=True, stable=True)[:, :count]
        picked = values.gather(1, chosen.clamp(min=0).long()[:, None])[:, 0]
        return LogProbabilities(picked, top.int(), values.gather(1, top))


def _process(
    logits: NDArray[np.float32], row: np.void, processors: LogitsProcessors
) -> NDArray[np.float32] | None:
    """None if the row's mask is late."""
    slot, size = int(row["slot"]), len(logits)
    if row["has_penalties"]:
        history = processors.histories[slot, : int(row["position"])].cpu().numpy()
        seen = np.unique(history[history < size])
        counts = np.bincount(history[row["prompt_tokens"] :], minlength=size)[seen]
        values, repetition = logits[seen], row["repetition_penalty"]
        values = np.where(values > 0, values / repetition, values * repetition)
        values -= row["frequency_penalty"] * counts.astype(np.float32)
        logits[seen] = values - row["presence_penalty"] * (counts > 0)
    tokens, bits = processors.biases[slot, : int(row["biases"])].cpu().numpy().T
    np.add.at(logits, tokens[tokens < size], bits[tokens < size].view(np.float32))
    if row["has_mask"]:
        stamp = processors.stamps[int(row["mask_row"])].tolist()
        if stamp != [row["mask_placing"], row["position"]]:
            return None
        fence()
        mask = processors.masks[int(row["mask_row"])].numpy().view(np.uint8)
        logits[np.unpackbits(mask, bitorder="little")[:size] == 0] = -np.inf
    return logits


def _choose(logits: NDArray[np.float64], row: np.void) -> int:
    peak = logits.max()
    if not np.isfinite(peak):
        return NOT_FINITE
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
