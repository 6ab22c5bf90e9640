"""The adapters' memory on the device, and which of them each slot has."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pelton_common.errors import StartupError
from pelton_engine.core.plan import Admission
from pelton_engine.lora.files import StoredAdapter, adaptable
from pelton_engine.lora.ops import AdaptedOps
from pelton_engine.lora.source import DOWN, PARTS, UP, adapter_source, ranks_by_key
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.resident import ResidentLoader
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.memory import free_bytes
from pelton_engine.runtime.transfer import overwrite
from pelton_kernels.lora import RANK_MULTIPLE, LoraWeights
from pelton_kernels.ops import Ops


class Adapters:
    """Every place has room for the largest rank, at addresses that graphs can keep."""

    def __init__(
        self,
        ops: Ops,
        options: EngineOptions,
        device: torch.device,
        share: Callable[[WeightSource], WeightSource],
    ) -> None:
        """`share` gives this rank's part of a source."""
        self._count, self._rank = options.max_loras or 0, _rounded(options.max_lora_rank or 0)
        self._share = share
        self._lora_slots = np.full(options.max_running + 1, -1, np.int32)  # by slot; one is scratch
        self._factors: dict[str, LoraWeights] = {}
        self.ops = AdaptedOps(ops, torch.tensor(self._lora_slots, device=device))

    def make_room(self, load: ResidentLoader) -> None:
        """Call this once the decoder has loaded its matrices."""
        blank, free = self._loader(load, None), free_bytes(load.device)
        for key in adaptable(load.source.table):
            outputs = len(load.matrices[key].values)
            down, up = _read(blank, key, outputs)
            if (free := free - self._count * (down.nbytes + up.nbytes)) < 0:
                raise StartupError(
                    f"{self._count} adapters of rank {self._rank} do not fit in the memory that "
                    "the weights leave; lower --max-loras or --max-lora-rank"
                )
            self._factors[key] = LoraWeights(
                down.new_empty(self._count, *down.shape),
                up.new_empty(self._count, *up.shape),
                _filled(blank.tensor(key + PARTS), outputs).flatten().to(torch.int8),
                self.ops.lora_slots.new_zeros(self._count),
            )
            self.ops.attach(load.matrices[key], self._factors[key])

    def write(self, load: Loader, lora_slot: int, adapter: StoredAdapter) -> None:
        ranks, load = ranks_by_key(load.source, adapter), self._loader(load, adapter)
        for key, factors in self._factors.items():
            factors.ranks[lora_slot] = _rounded(ranks.get(key, 0))
            if key in ranks:
                factors.down[lora_slot], factors.up[lora_slot] = _read(
                    load, key, len(factors.parts)
                )

    def admit(self, admission: Admission) -> None:
        slot, lora_slot = admission.slot, admission.request.adapter
        if self._lora_slots[slot] != lora_slot:
            self._lora_slots[slot] = lora_slot
            overwrite(self.ops.lora_slots[slot:], [self._lora_slots[slot : slot + 1]])

    def _loader(self, load: Loader, adapter: StoredAdapter | None) -> Loader:
        return replace(load, source=self._share(adapter_source(load.source, adapter, self._rank)))


def _read(load: Loader, key: str, outputs: int) -> tuple[Tensor, Tensor]:
    down, up = load.tensor(key + DOWN), load.tensor(key + UP)
    return down.view(-1, up.shape[1], down.shape[1]), _filled(up, outputs).T


def _filled(rows: Tensor, outputs: int) -> Tensor:
    """A matrix of a few rows has been padded with zeros."""
    return torch.nn.functional.pad(rows, (0, 0, 0, outputs - len(rows)))


def _rounded(rank: int) -> int:
    return -(-rank // RANK_MULTIPLE) * RANK_MULTIPLE
