"""Has every rank do the same updater. Only the leader reads the new weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pelton_engine.lora.files import StoredAdapter
from pelton_engine.model.loading.parameters import Piece
from pelton_engine.model.loading.quant.tensor import QuantizedTensor
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.loading.updates import FLOATS, outline
from pelton_engine.parallel.group import Group
from pelton_engine.parallel.processes import Followers
from pelton_engine.runtime.updater import WeightUpdater


class RankUpdater:
    """It takes whole sources, and writes this rank's share."""

    def __init__(self, own: WeightUpdater, whole: WeightSource, group: Group) -> None:
        self.model: WeightSource = outline(whole)
        self.tower = own.tower
        self._own, self._group = own, group

    def stop_copies(self) -> None:
        self._own.stop_copies()

    def write_weights(self, source: WeightSource | None = None) -> None:
        whole = _Broadcast(source or self.model, self._group)
        self._own.write_weights(self._group.shard(whole))

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None:
        self._own.write_adapter(lora_slot, adapter)

    def lend_pool(self, lent: bool) -> None:
        self._own.lend_pool(lent)
        self._group.least(0)  # so that the leader returns only once all have


Errand = Callable[[RankUpdater], None]


class LeaderUpdater:
    def __init__(self, own: RankUpdater, followers: Followers) -> None:
        self.model, self.tower = own.model, own.tower
        self._own, self._followers = own, followers

    def stop_copies(self) -> None:
        self._everywhere(RankUpdater.stop_copies)

    def write_weights(self, source: WeightSource) -> None:
        with self._followers.together():
            self._followers.send(RankUpdater.write_weights)
            self._own.write_weights(source)

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None:
        self._everywhere(partial(RankUpdater.write_adapter, lora_slot=lora_slot, adapter=adapter))

    def lend_pool(self, lent: bool) -> None:
        self._everywhere(partial(RankUpdater.lend_pool, lent=lent))

    def _everywhere(self, errand: Errand) -> None:
        with self._followers.together():
            self._followers.send(errand)
            errand(self._own)


class _Broadcast:
    """Every rank reads the same pieces in the same order, and gets the leader's values."""

    def __init__(self, source: WeightSource, group: Group) -> None:
        self._source, self._group = source, group
        self.folder, self.spec, self.table = source.folder, source.spec, source.table
        self.notes, self.quantization = source.notes, source.quantization

    def read(self, piece: Piece, device: torch.device) -> Tensor:
        own = None if self._group.rank else self._source.read(piece, device)
        assert not isinstance(own, QuantizedTensor), "an update is never quantized"
        kind = torch.tensor([0 if own is None else FLOATS.index(own.dtype)], device=device)
        dtype = FLOATS[int(self._group.broadcast(kind))]
        values = torch.empty(piece.shape, dtype=dtype, device=device)
        return self._group.broadcast(values if own is None else values.copy_(own))
