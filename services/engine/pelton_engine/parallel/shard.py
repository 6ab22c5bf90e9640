"""One rank's part of the weights, as a narrower model."""

import torch
from torch import Tensor

from pelton_engine.model.loading.loader import pad_to
from pelton_engine.model.loading.parameters import Piece
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_engine.model.loading.source import WeightSource


class Shard:
    """The spec has this rank's heads. It keeps the whole vocabulary, since logits are gathered."""

    def __init__(self, whole: WeightSource, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = whole, rank, ranks
        self.folder, self.table, self.notes = whole.folder, whole.table, whole.notes
        self.quantization = whole.quantization
        self.spec = whole.spec.share(ranks)

    def read(self, piece: Piece, device: torch.device) -> Tensor | QuantizedTensor:
        """A view of this rank's slice. Past the tensor's end, a copy that is filled with zeros."""
        whole = self._whole.read(piece, device)
        if piece.added_once and self._rank and isinstance(whole, Tensor):
            return torch.zeros_like(whole)
        if piece.sharding is None:
            return whole
        axis = piece.sharding.axis
        share = piece.sharding.share(whole.shape[axis], self._ranks)
        shares = whole.shape[axis] // share if piece.sharding.repeats else self._ranks
        own = self._rank * shares // self._ranks
        start, end = (min(index * share, whole.shape[axis]) for index in (own, own + 1))
        return pad_to(whole.narrow(axis, start, end - start), piece.sharding, share)
