"""Changes what the engine serves, one change at a time, at moments when no request can mind."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext

from pelton.v1 import engine_pb2
from pelton_common.errors import RequestError
from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.served import (
    ControlCommand,
    Freeze,
    LoadAdapter,
    UnloadAdapter,
    UpdateWeights,
    check_name,
)
from pelton_engine.service import wire
from pelton_engine.service.control.journal import Journal
from pelton_engine.service.control.weights_root import WeightsRoot
from pelton_engine.service.frontend.dispatcher import Dispatcher
from pelton_engine.service.pipe import Answer, Command

log = logging.getLogger(__name__)


class ControlPlane:
    """Whoever calls one of its coroutines holds `turn`. Each may raise RequestError."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        send: Callable[[Sequence[Command]], None],
        root: WeightsRoot,
        journal: Journal,
    ) -> None:
        self.turn = asyncio.Lock()
        self.is_loading = False  # which may keep the loop silent for as long as a start does
        self._dispatcher = dispatcher
        self._admission = dispatcher.admission
        self._first_adapters = set(self._admission.served.adapters)
        self._send = send
        self._root = root
        self._journal = journal
        self._answers: asyncio.Queue[Answer] = asyncio.Queue()

    def hear(self, answer: Answer) -> None:
        self._answers.put_nowait(answer)

    def abort_requests(self) -> None:
        """It needs no turn, since the change that has one may be waiting for these requests."""
        self._dispatcher.cancel(self._admission.inside)

    async def update_weights(self, weight_dir: str, version: int | None) -> None:
        command = UpdateWeights(self._root.find(weight_dir), version)
        async with self._alone():
            await self._load(command)
            self._admission.lost_weights = ""
            served, changes = self._admission.served, self._journal.changes
            changes.weight_dir, changes.fingerprint = served.weight_dir, served.fingerprint
            changes.version = served.version
            self._journal.save()
        log.info("serving version %d of the weights, from %r", served.version, served.weight_dir)

    async def load_adapter(self, name: str, folder: str, replaces: bool) -> None:
        admission = self._admission
        served, busy = admission.served, admission.busy_lora_slots
        with wire.as_request_errors():
            lora_slot = served.lora_slot_for(name, replaces, busy)
        command = LoadAdapter(name, self._root.find(folder), lora_slot)
        in_use = busy | {adapter.lora_slot for adapter in served.adapters.values()}
        async with self._alone() if lora_slot in in_use else nullcontext():
            await self._ask(command)
            admission.lost_adapters.pop(name, None)
        adapter = admission.served.adapters[name]
        self._journal.changes.loaded[name] = (adapter.folder, adapter.digest)
        self._journal.save()
        log.info("loaded the adapter %r from %r", name, adapter.folder)

    async def unload_adapter(self, name: str) -> None:
        with wire.as_request_errors():
            check_name(name)
        if not self._admission.lost_adapters.pop(name, None):
            await self._ask(UnloadAdapter(name))
        changes = self._journal.changes
        changes.loaded.pop(name, None)
        if name in self._first_adapters and name not in changes.unloaded:
            changes.unloaded.append(name)
        self._journal.save()

    async def pause(self, mode: engine_pb2.PauseMode.ValueType) -> None:
        if mode not in engine_pb2.PauseMode.values():
            raise RequestError(f"mode is {mode}, which is no PauseMode")
        self._set_paused(True)
        if mode == engine_pb2.PAUSE_MODE_ABORT:
            self.abort_requests()
        if mode in (engine_pb2.PAUSE_MODE_WAIT, engine_pb2.PAUSE_MODE_ABORT):
            await self._drain()
        else:
            await self._ask(Freeze(True))

    async def resume(self) -> None:
        await self._ask(Freeze(False))
        self._set_paused(False)
        self._dispatcher.release()

    async def restore(self) -> None:
        """Makes the changes in the journal again. What is lost stays in it, for the next start."""
        admission, changes = self._admission, self._journal.changes
        if changes.weight_dir:
            try:
                await self._load(
                    UpdateWeights(self._root.find(changes.weight_dir), changes.version)
                )
                if admission.served.fingerprint != changes.fingerprint:
                    raise RequestError("they, or the engine's settings, have changed since")
            except RequestError as error:
                admission.lost_weights = _report_loss(
                    f"version {changes.version} of the weights", changes.weight_dir, error
                )
        for name in admission.served.adapters.keys() & {*changes.unloaded, *changes.loaded}:
            await self._ask(UnloadAdapter(name))
        for name, (folder, digest) in changes.loaded.items():
            try:
                with wire.as_request_errors():
                    lora_slot = admission.served.lora_slot_for(name, replaces=False)
                await self._load(LoadAdapter(name, self._root.find(folder), lora_slot))
                if admission.served.adapters[name].digest != digest:
                    await self._ask(UnloadAdapter(name))
                    raise RequestError("its files have changed since")
            except RequestError as error:
                admission.lost_adapters[name] = _report_loss(f"the adapter {name!r}", folder, error)
        admission.paused = changes.paused

    def _set_paused(self, paused: bool) -> None:
        self._admission.paused = self._journal.changes.paused = paused
        self._journal.save()

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """The loop has no request meanwhile: those that it had have finished, and new ones wait."""
        self._admission.changing = True
        try:
            await self._drain()
            yield
        finally:
            self._admission.changing = False
            self._dispatcher.release()

    async def _drain(self) -> None:
        await self._ask(Freeze(False))
        await self._admission.emptied()

    async def _load(self, command: ControlCommand) -> None:
        """For a loop with no requests."""
        self.is_loading = True
        try:
            await self._ask(command)
        finally:
            self.is_loading = False

    async def _ask(self, command: ControlCommand) -> None:
        self._send([command])
        outcome = (await self._answers.get()).outcome
        if isinstance(outcome, InvalidRequest):
            with wire.as_request_errors():
                raise outcome
        self._admission.served = outcome


def _report_loss(what: str, folder: str, error: RequestError) -> str:
    line = f"the engine has restarted without {what} from {folder}: {error.message}"
    log.error("%s", line)
    return line
