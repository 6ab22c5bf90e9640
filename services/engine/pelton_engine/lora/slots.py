"""The adapters' memory on the device, and which of them each slot has."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pelton_common.errors import StartupError
from pelton_engine.core.plan import Admission
from pelton_engine.lora.files import StoredAdapter, adaptable
from pelton_engine.lora.source import DOWN, PARTS, UP, adapter_source, ranks_by_key
from pelton_engine.model.layers.linear import Lora
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.parameters import COLUMNS, ROWS, Table
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_kernels.lora import RANK_MULTIPLE, LoraWeights
from pelton_kernels.transfer import overwrite


class LoraSlots:
    """Every LoRA slot has room for the largest rank, at addresses that graphs can keep."""

    def __init__(self, weights: ModelWeights, options: EngineOptions, free_bytes: int) -> None:
        """Gives each of the model's adaptable matrices its adapters' memory."""
        count, loader = options.max_loras or 0, weights.loader
        check_slots(options, slot_bytes(loader.source.table, options, loader.dtype), free_bytes)
        self._weights, self._rank = weights, _rounded(options.max_lora_rank or 0)
        self._by_slot = np.full(options.max_running + 1, -1, np.int32)  # one is scratch
        self._on_device = torch.tensor(self._by_slot, device=weights.loader.device)
        self._factors: dict[str, LoraWeights] = {}
        blank = self._loader(None)
        for key in adaptable(weights.loader.source.table):
            linear = weights.linears[key]
            outputs = len(linear.weight.values)
            down, up = _read(blank, key, outputs)
            self._factors[key] = LoraWeights(
                down.new_empty(count, *down.shape),
                up.new_empty(count, *up.shape),
                _padded(blank.tensor(key + PARTS), outputs).flatten().to(torch.int8),
                self._on_device.new_zeros(count),
            )
            linear.lora = Lora(self._factors[key], self._on_device)

    def write(self, lora_slot: int, adapter: StoredAdapter) -> None:
        ranks, load = ranks_by_key(self._weights.loader.source, adapter), self._loader(adapter)
        for key, factors in self._factors.items():
            factors.ranks[lora_slot] = _rounded(ranks.get(key, 0))
            if key in ranks:
                down, up = _read(load, key, len(factors.parts))
                factors.down[lora_slot], factors.up[lora_slot] = down, up

    def admit(self, admission: Admission) -> None:
        slot, lora_slot = admission.slot, admission.request.adapter
        if self._by_slot[slot] != lora_slot:
            self._by_slot[slot] = lora_slot
            overwrite(self._on_device[slot:], [self._by_slot[slot : slot + 1]])

    def _loader(self, adapter: StoredAdapter | None) -> Loader:
        loader = self._weights.loader
        whole = adapter_source(loader.source, adapter, self._rank)
        return replace(loader, source=self._weights.ranks.shard(whole))


def slot_bytes(table: Table, options: EngineOptions, dtype: torch.dtype) -> int:
    """Of all LoRA slots, on one rank."""
    values, ranks = 0, options.tensor_parallel
    for row in adaptable(table).values():
        inputs = {piece.name: piece.share(ranks)[COLUMNS] for piece in row.pieces}
        values += sum(inputs.values()) + sum(piece.share(ranks)[ROWS] for piece in row.pieces)
    return (options.max_loras or 0) * _rounded(options.max_lora_rank or 0) * values * dtype.itemsize


def check_slots(options: EngineOptions, needed_bytes: int, free_bytes: int) -> None:
    if needed_bytes > max(free_bytes, 0):
        raise StartupError(
            f"{options.max_loras} adapters of rank {options.max_lora_rank} do not fit in the "
            "memory that the weights leave; lower --max-loras or --max-lora-rank"
        )


def _read(load: Loader, key: str, outputs: int) -> tuple[Tensor, Tensor]:
    down, up = load.tensor(key + DOWN), load.tensor(key + UP)
    return down.view(-1, up.shape[1], down.shape[1]), _padded(up, outputs).T


def _padded(rows: Tensor, outputs: int) -> Tensor:
    """A matrix of a few rows has been padded with zeros."""
    return torch.nn.functional.pad(rows, (0, 0, 0, outputs - len(rows)))


def _rounded(rank: int) -> int:
    return -(-rank // RANK_MULTIPLE) * RANK_MULTIPLE
