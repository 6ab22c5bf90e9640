"""Changes what a loop serves: any thread checks a change, and the loop's own then commits it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from pelton_engine.model.loading.updates import open_tower_update, open_update
from pelton_engine.runtime.updater import WeightUpdater

OnProgress = Callable[[], None]


class Checked(NamedTuple):
    """A change that is known to be sound. No other change of `served` may come before it."""

    served: Served
    write: Callable[[], None] = lambda: None


class Control:
    """Its methods raise InvalidRequest, with nothing changed, if a command cannot be obeyed."""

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
        return self.commit(self.check(command))

    def check(self, command: ControlCommand, on_progress: OnProgress = lambda: None) -> Checked:
        """`on_progress` hears of each tensor, both now and in the commit."""
        try:
            return _CHECKS[type(command)](self, command, on_progress)
        except CheckpointError as error:
            raise InvalidRequest(str(error)) from None

    def commit(self, checked: Checked) -> Served:
        """Between two steps."""
        checked.write()
        self.served = checked.served
        return self.served

    def _update_weights(self, command: UpdateWeights, on_progress: OnProgress) -> Checked:
        folder = command.weights if isinstance(command.weights, str) else ""
        stamps = _stamps(folder)
        source, served = open_update(self._model, command.weights, on_progress), self.served
        tower = self._updater.tower
        of_tower = tower and open_tower_update(tower.loader.source, command.weights, on_progress)
        checkpoint = self._take_fingerprint(Path(folder)) if folder else ""

        def write() -> None:
            if _stamps(folder) != stamps:  # the source maps the files, and would show it
                raise InvalidRequest(f"{folder} has changed since it was checked; send it again")
            self.torn = True
            self._clear_cache()
            try:
                if tower and of_tower:
                    tower.reload(of_tower)
                self._updater.write_weights(source)
            except CheckpointError as error:  # it is too late to say that nothing has changed
                raise RuntimeError(f"the weights changed while they were read: {error}") from None
            if _stamps(folder).items() - stamps.items():  # a file that is gone was still mapped
                raise RuntimeError(f"the weights in {folder} changed while they were read")
            self.torn = False

        version = (served.version + 1) % 2**64 if command.version is None else command.version
        after = replace(served, checkpoint=checkpoint, version=version, weight_dir=folder)
        return Checked(after, write)

    def _load_adapter(self, command: LoadAdapter, _: OnProgress) -> Checked:
        stored = read_adapter(Path(command.folder), self._model, self.served.max_rank)
        adapter = Adapter(command.folder, stored.rank, stored.digest, command.lora_slot)
        return Checked(
            replace(self.served, adapters={**self.served.adapters, command.name: adapter}),
            partial(self._updater.write_adapter, command.lora_slot, stored),
        )

    def _unload_adapter(self, command: UnloadAdapter, _: OnProgress) -> Checked:
        gone = self.served.adapter(command.name)
        kept = {name: each for name, each in self.served.adapters.items() if each is not gone}
        return Checked(replace(self.served, adapters=kept))

    def _freeze(self, command: Freeze, _: OnProgress) -> Checked:
        return Checked(self.served, partial(setattr, self._loop, "frozen", command.frozen))

    def _sleep(self, command: Sleep, _: OnProgress) -> Checked:
        if command.asleep == self.asleep:
            return Checked(self.served)

        def write() -> None:
            self._clear_cache()
            self._updater.lend_pool(command.asleep)
            self.asleep = command.asleep

        return Checked(self.served, write)

    def _clear_cache(self) -> None:
        self._updater.stop_copies()
        self._loop.clear_cache()


class PauseOnly(Control):
    """For a model whose weights do not change while it is served."""

    def __init__(self, loop: Loop, served: Served) -> None:
        self.served, self._loop = served, loop
        self.asleep = self.torn = False

    def check(self, command: ControlCommand, on_progress: OnProgress = lambda: None) -> Checked:
        if not isinstance(command, Freeze):
            raise InvalidRequest(
                "a model that embeds or reranks can only pause; for other weights, start it again"
            )
        return super().check(command)


def _stamps(folder: str) -> dict[str, tuple[int, int, int]]:
    """What shows that a file of weights has been written to, replaced or removed."""
    stamps = {}
    for path in Path(folder).glob("*.safetensors") if folder else ():
        with suppress(OSError):
            found = path.stat()
            stamps[path.name] = (found.st_ino, found.st_size, found.st_mtime_ns)
    return stamps


_CHECKS: dict[type, Callable[[Control, Any, OnProgress], Checked]] = {
    UpdateWeights: Control._update_weights,
    LoadAdapter: Control._load_adapter,
    UnloadAdapter: Control._unload_adapter,
    Freeze: Control._freeze,
    Sleep: Control._sleep,
}
