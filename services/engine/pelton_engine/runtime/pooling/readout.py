"""Turns texts' features into vectors or scores, on the host and each text by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pelton_common.retrieval import Retrieval
from pelton_engine.core.plan import FAILED, StepResult
from pelton_engine.core.request import Request
from pelton_engine.model.loading.parameters import Piece
from pelton_engine.model.loading.source import WeightSource
from pelton_kernels.transfer import Download

Floats = NDArray[np.float64]
_SHORTEST = 1e-12  # a vector of zeros stays one


class Readout:
    """A score's last product is taken here: in bf16, near documents would often tie."""

    def __init__(self, retrieval: Retrieval, source: WeightSource) -> None:
        self._retrieval, table = retrieval, source.table
        self._weights: Floats | None = None
        self._bias = 0.0
        if retrieval.score_tokens:
            [head] = table["head"].pieces
            rows = (head._replace(rows=range(id, id + 1)) for id in retrieval.score_tokens)
            true, *false = (_read(source, row) for row in rows)
            self._weights = true - sum(false)
        elif "score" in table:
            self._weights = _read(source, *table["score"].pieces)
            self._bias = _read(source, *table["score_bias"].pieces).item()

    def __call__(self, features: Floats, dimensions: int) -> bytes:
        """numpy adds along a row in an order that depends only on the row's length."""
        if self._weights is not None:
            values = (features * self._weights).sum(axis=1) + self._bias
            if self._retrieval.sigmoid:
                values = np.exp(-np.logaddexp(0, -values))
        else:
            values = features[:, : dimensions or self._retrieval.dimensions or None]
            if self._retrieval.normalizes:
                lengths = np.sqrt(np.square(values).sum(axis=1, keepdims=True))
                values = values / np.maximum(lengths, _SHORTEST)
        return bytes(values.astype("<f4").data)


@dataclass(slots=True)
class Gathered:
    """A request's results so far."""

    request: Request
    parts: list[bytes] = field(default_factory=list)
    is_finite: bool = True


class Share(NamedTuple):
    """What one span has of a step's features."""

    gathered: Gathered
    texts: int
    is_last: bool


class PooledStep:
    def __init__(self, features: Tensor, shares: Sequence[Share], readout: Readout) -> None:
        self._download, self._shares, self._readout = Download([features]), shares, readout

    def wait(self) -> StepResult:
        """Steps are waited for once each, and in order."""
        features = _widened(self._download.tensors()[0])
        tokens, vectors, first = [], {}, 0
        for gathered, texts, is_last in self._shares:
            own, request, first = features[first : first + texts], gathered.request, first + texts
            gathered.is_finite &= bool(np.isfinite(own).all())
            if texts and gathered.is_finite and request.pooling:
                gathered.parts.append(self._readout(own, request.pooling.dimensions))
            tokens.append([0 if gathered.is_finite else FAILED] if is_last else [])
            if is_last:
                vectors[request.id] = b"".join(gathered.parts)
        return StepResult(tokens, vectors=vectors)


def _widened(values: Tensor) -> Floats:
    return values.float().numpy().astype(np.float64)


def _read(source: WeightSource, piece: Piece) -> Floats:
    values = source.read(piece, torch.device("cpu"))
    return _widened(values if isinstance(values, Tensor) else values.dequantized(torch.float32))
