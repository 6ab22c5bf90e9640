"""Applies control commands between two steps of the loop, with one handler for each."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pelton_common.errors import CheckpointError
from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.served import (
    Adapter,
    ControlCommand,
    Freeze,
    LoadAdapter,
    Served,
    Sleep,
    UnloadAdapter,
    UpdateWeights,
)
from pelton_engine.loop import Loop
from pelton_engine.lora.files import read_adapter
from pelton_engine.model.loading.updates import open_update
from pelton_engine.runtime.updater import WeightUpdater


class Control:
    def __init__(
        self,
        loop: Loop,
        updater: WeightUpdater,
        served: Served,
        take_fingerprint: Callable[[Path], str],
    ) -> None:
        self.served = served
        self.asleep = False
        self.torn = False  # an update was cut short, so the weights are of two versions
        self._loop = loop
        self._updater = updater
        self._model = updater.model
        self._take_fingerprint = take_fingerprint

    def apply(self, command: ControlCommand) -> Served:
        """Raises InvalidRequest, with nothing changed, if the command cannot be carried out."""
        try:
            self.served = _HANDLERS[type(command)](self, command)
        except CheckpointError as error:
            raise InvalidRequest(str(error)) from None
        return self.served

    def _update_weights(self, command: UpdateWeights) -> Served:
        source, served = open_update(self._model, command.weights), self.served
        folder = command.weights if isinstance(command.weights, str) else ""
        fingerprint = self._take_fingerprint(Path(folder)) if folder else ""
        self.torn = True
        try:
            self._updater.write_weights(source)
        except CheckpointError as error:  # it is too late to say that nothing has changed
            raise RuntimeError(f"the weights changed while they were read: {error}") from None
        self.torn = False
        return replace(
            served,
            fingerprint=fingerprint,
            version=(served.version + 1) % 2**64 if command.version is None else command.version,
            weight_dir=folder,
            epoch=served.epoch + 1,
        )

    def _load_adapter(self, command: LoadAdapter) -> Served:
        stored = read_adapter(Path(command.folder), self._model, self.served.max_rank)
        self._updater.write_adapter(command.lora_slot, stored)
        adapter = Adapter(command.folder, stored.rank, stored.digest, command.lora_slot)
        return replace(self.served, adapters={**self.served.adapters, command.name: adapter})

    def _unload_adapter(self, command: UnloadAdapter) -> Served:
        gone = self.served.adapter(command.name)
        kept = {name: each for name, each in self.served.adapters.items() if each is not gone}
        return replace(self.served, adapters=kept)

    def _freeze(self, command: Freeze) -> Served:
        self._loop.frozen = command.frozen
        return self.served

    def _sleep(self, command: Sleep) -> Served:
        if command.asleep == self.asleep:
            return self.served
        self._updater.lend_pool(command.asleep)
        self.asleep = command.asleep
        return replace(self.served, epoch=self.served.epoch + 1)


_HANDLERS: dict[type, Callable[[Control, Any], Served]] = {
    UpdateWeights: Control._update_weights,
    LoadAdapter: Control._load_adapter,
    UnloadAdapter: Control._unload_adapter,
    Freeze: Control._freeze,
    Sleep: Control._sleep,
}
