"""Changes a runner's weights, adapters and memory between its steps."""

from dataclasses import replace
from typing import Protocol

import torch

from pelton_engine.lora.files import StoredAdapter
from pelton_engine.lora.slots import LoraSlots
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.loading.updates import outline
from pelton_engine.model.weights import ModelWeights
from pelton_engine.runtime.memory import release_freed_host_memory
from pelton_engine.runtime.runner import Runner


class WeightUpdater(Protocol):
    model: WeightSource  # its outline: no tensor can be read from it
    tower: ModelWeights | None  # only the first rank has them

    def stop_copies(self) -> None:
        """Those between the cache's tiers. None of them reads or writes the device afterwards."""

    def write_weights(self, source: WeightSource) -> None: ...

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None: ...

    def lend_pool(self, lent: bool) -> None:
        """Frees the cache's memory, or takes it again. What it held is lost."""


class LocalUpdater:
    """Of a runner in this process."""

    def __init__(
        self,
        weights: ModelWeights,
        lora: LoraSlots | None,
        runner: Runner,
        tower: ModelWeights | None,
    ) -> None:
        self.tower = tower
        self.model: WeightSource = outline(weights.loader.source)
        weights.loader = replace(weights.loader, source=self.model)  # so that the files are closed
        self._weights, self._lora, self._runner = weights, lora, runner

    def stop_copies(self) -> None:
        if self._runner.copier:
            self._runner.copier.stop()

    def write_weights(self, source: WeightSource) -> None:
        """The way is that of a start, so the bits are too."""
        self._weights.reload(source)
        if self._runner.copier:
            self._runner.copier.note_weights()
        if self._weights.loader.device.type == "cuda":
            torch.cuda.synchronize()  # the caller may now change its tensors, on any stream
        else:
            release_freed_host_memory()

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None:
        assert self._lora
        self._lora.write(lora_slot, adapter)

    def lend_pool(self, lent: bool) -> None:
        torch.cuda.empty_cache()  # of the borrower's, which would split the pool's memory up
        self._runner.hold_cache(not lent)
        torch.cuda.empty_cache()
