"""What is done to a runner between its steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch

from pelton_engine.lora.files import StoredAdapter
from pelton_engine.model.decoder import Decoder
from pelton_engine.model.loading.resident import ResidentLoader, overwrite
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.loading.updates import outline
from pelton_engine.runtime.lora_slots import Adapters
from pelton_engine.runtime.memory import release_freed_host_memory


class WeightUpdater(Protocol):
    model: WeightSource  # its outline: no tensor can be read from it

    def write_weights(self, source: WeightSource) -> None: ...

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None: ...

    def lend_pool(self, lent: bool) -> None:
        """Frees the cache's memory, or takes it again. What it held is lost."""


class LocalUpdater:
    """Of a runner in this process."""

    def __init__(
        self,
        load: ResidentLoader,
        decoder: Decoder,
        adapters: Adapters | None,
        hold_pools: Callable[[bool], None],
    ) -> None:
        self.model: WeightSource = outline(load.source)
        self._load = replace(load, source=self.model)
        self._decoder = decoder
        self._adapters = adapters
        self._hold_pools = hold_pools

    def write_weights(self, source: WeightSource) -> None:
        """The way is that of a start, so the bits are too."""
        overwrite(self._decoder, Decoder(replace(self._load, source=source), self._decoder.cos_sin))
        if self._load.device.type == "cuda":
            torch.cuda.synchronize()  # the caller may now change its tensors, on any stream
        else:
            release_freed_host_memory()

    def write_adapter(self, lora_slot: int, adapter: StoredAdapter) -> None:
        assert self._adapters
        self._adapters.write(self._load, lora_slot, adapter)

    def lend_pool(self, lent: bool) -> None:
        torch.cuda.empty_cache()  # of the borrower's, which would split the pool's memory up
        self._hold_pools(not lent)
        torch.cuda.empty_cache()
