"""Changes what the engine serves, one change at a time.

A change is checked, and its record staged, before any request waits for it. It is then made and
recorded, and only after that does any request or caller see it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from pelton.v1 import engine_pb2
from pelton_common.errors import Code, EngineFailure, RequestError
from pelton_engine.core.served import (
    Freeze,
    LoadAdapter,
    Served,
    UnloadAdapter,
    UpdateWeights,
    check_name,
)
from pelton_engine.service import wire
from pelton_engine.service.control.journal import Changes, Journal
from pelton_engine.service.control.loop_calls import LoopCalls
from pelton_engine.service.control.state import StateMachine
from pelton_engine.service.control.weights_root import WeightsRoot
from pelton_engine.service.frontend.dispatcher import Dispatcher
from pelton_engine.service.pipe import Check, Commit, Discard

log = logging.getLogger(__name__)


class ControlPlane:
    """Its changes raise RequestError with nothing changed, or EngineFailure to end the engine."""

    def __init__(
        self,
        machine: StateMachine,
        dispatcher: Dispatcher,
        loop: LoopCalls,
        root: WeightsRoot,
        journal: Journal,
        first_adapters: frozenset[str],
    ) -> None:
        self._machine = machine
        self._dispatcher = dispatcher
        self._admission = dispatcher.admission
        self._loop = loop
        self._root = root
        self._journal = journal
        self._first_adapters = first_adapters  # that a start loads unless told otherwise
        self._turn = asyncio.Lock()
        self._frozen = False
        machine.listeners.append(self._freeze_or_thaw)

    async def update_weights(self, weight_dir: str, version: int | None) -> None:
        async with self._turn:
            before = self._journal.changes  # which knows the version of weights that were lost
            version = (before.version + 1) % 2**64 if version is None else version
            async with self._checked(UpdateWeights(weight_dir, version)) as served:
                changes = replace(
                    before,
                    weight_dir=served.weight_dir,
                    version=version,
                    fingerprint=served.checkpoint,
                )
                await self._stage(changes)
                with self._meanwhile(updating=True):
                    await self._finish_requests()
                    await self._commit(changes, await self._loop.ask(Commit()))
                    self._machine.change(lost="")
        log.info("serving version %d of the weights, from %r", version, served.weight_dir)

    async def load_adapter(self, name: str, folder: str, replaces: bool) -> None:
        async with self._turn:
            admission, before = self._admission, self._journal.changes
            with wire.as_request_errors():
                slot = admission.served.lora_slot_for(name, replaces, admission.busy_lora_slots)
            old = admission.served.adapters.get(name)
            async with self._checked(LoadAdapter(name, folder, slot)) as served:
                new = served.adapters[name]
                loaded = {**before.loaded, name: (new.folder, new.digest)}
                changes = replace(before, loaded=loaded, max_lora_rank=served.max_rank)
                await self._stage(changes)
                with self._meanwhile(replacing=name if old and old.lora_slot == slot else None):
                    await self._finish_requests(slot)
                    await self._commit(changes, await self._loop.ask(Commit()))
                    admission.lost_adapters.pop(name, None)
        log.info("loaded the adapter %r from %r", name, new.folder)

    async def unload_adapter(self, name: str) -> None:
        async with self._turn:
            served, before = self._admission.served, self._journal.changes
            is_lost = name in self._admission.lost_adapters
            with wire.as_request_errors():
                check_name(name)
                if not is_lost:
                    served.adapter(name)
            changes = replace(
                before,
                loaded={key: entry for key, entry in before.loaded.items() if key != name},
                unloaded=sorted({*before.unloaded, *{name} & self._first_adapters}),
                max_lora_rank=served.max_rank,
            )
            await self._stage(changes)
            await self._commit(
                changes, served if is_lost else await self._loop.ask(UnloadAdapter(name))
            )
            self._admission.lost_adapters.pop(name, None)

    async def pause(self, mode: engine_pb2.PauseMode.ValueType) -> None:
        if mode not in engine_pb2.PauseMode.values():
            raise RequestError(f"mode is {mode}, which is no PauseMode")
        aborts = mode == engine_pb2.PAUSE_MODE_ABORT
        with self._waiting_to_pause():
            if aborts and self._turn.locked():  # the change ahead may be waiting for these
                self._dispatcher.cancel(self._admission.inside)
            async with self._turn:
                await self._set_paused(True)
                if aborts:
                    self._dispatcher.cancel(self._admission.inside)
                if aborts or mode == engine_pb2.PAUSE_MODE_WAIT:
                    await self._finish_requests()
                await self._loop.ask(Freeze(self._frozen))  # its answer follows the last step

    async def resume(self) -> None:
        async with self._turn:
            await self._set_paused(False)

    async def restore(self) -> None:
        """Makes the changes in the journal again. What is lost stays in it, for the next start."""
        admission, changes = self._admission, self._journal.changes
        if changes.weight_dir:
            try:
                await self._restore_weights(changes)
            except RequestError as error:
                what = f"version {changes.version} of the weights"
                self._machine.change(lost=_report_loss(what, changes.weight_dir, error))
        for name in admission.served.adapters.keys() & {*changes.unloaded, *changes.loaded}:
            admission.served = await self._loop.ask(UnloadAdapter(name))
        for name, (folder, digest) in changes.loaded.items():
            try:
                await self._restore_adapter(name, folder, digest)
            except RequestError as error:
                admission.lost_adapters[name] = _report_loss(f"the adapter {name!r}", folder, error)
        if changes.paused:
            log.warning("the engine has restarted into a pause: requests wait until POST /resume")
        self._machine.change(paused=changes.paused)

    async def _restore_weights(self, changes: Changes) -> None:
        async with self._checked(UpdateWeights(changes.weight_dir, changes.version)) as served:
            if served.checkpoint != changes.fingerprint:
                raise RequestError("they, or the engine's settings, have changed since")
            self._admission.served = await self._loop.ask(Commit())

    async def _restore_adapter(self, name: str, folder: str, digest: str) -> None:
        with wire.as_request_errors():
            slot = self._admission.served.lora_slot_for(name, replaces=False)
        async with self._checked(LoadAdapter(name, folder, slot)) as served:
            if served.adapters[name].digest != digest:
                raise RequestError("its files have changed since")
            self._admission.served = await self._loop.ask(Commit())

    @asynccontextmanager
    async def _checked(self, command: UpdateWeights | LoadAdapter) -> AsyncIterator[Served]:
        """Gives what would be served after a Commit. The loop goes on stepping while it reads."""
        if isinstance(command, UpdateWeights):
            folder = await asyncio.to_thread(self._root.find, str(command.weights))
            command = replace(command, weights=folder)
        else:
            folder = await asyncio.to_thread(self._root.find, command.folder)
            command = replace(command, folder=folder)
        try:
            yield await self._loop.ask(Check(command))
        finally:
            self._loop.post(Discard())

    async def _stage(self, changes: Changes) -> None:
        try:
            await asyncio.to_thread(self._journal.stage, changes)
        except OSError as error:
            problem = f"nothing was changed, since --weights-journal cannot be written: {error}"
            log.error("%s", problem)
            raise RequestError(problem, Code.INTERNAL) from None

    async def _commit(self, changes: Changes, served: Served) -> None:
        try:
            await asyncio.to_thread(self._journal.commit, changes)
        except OSError as error:  # only a restart can now bring back what the journal says
            raise EngineFailure(f"a change was made, but cannot be recorded: {error}") from None
        self._admission.served = served

    async def _set_paused(self, paused: bool) -> None:
        if paused != self._journal.changes.paused:
            changes = replace(self._journal.changes, paused=paused)
            await self._stage(changes)
            await self._commit(changes, self._admission.served)
            log.info("paused: requests wait until POST /resume" if paused else "resumed")
        self._machine.change(paused=paused)

    async def _finish_requests(self, lora_slot: int | None = None) -> None:
        """Those that are in the loop, or those of them that use this slot."""
        if self._admission.has_inside(lora_slot):
            with self._meanwhile(finishing=True):
                await self._admission.emptied(lora_slot)

    @contextmanager
    def _meanwhile(self, **facts: Any) -> Iterator[None]:
        before = {name: getattr(self._machine.status, name) for name in facts}
        self._machine.change(**facts)
        try:
            yield
        except (EngineFailure, asyncio.CancelledError):  # no request may meet what is unrecorded
            before = {}
            raise
        finally:
            self._machine.change(**before)

    @contextmanager
    def _waiting_to_pause(self) -> Iterator[None]:
        machine = self._machine
        machine.change(pauses_waiting=machine.status.pauses_waiting + 1)
        try:
            yield
        finally:
            machine.change(pauses_waiting=machine.status.pauses_waiting - 1)

    def _freeze_or_thaw(self) -> None:
        if self._frozen != self._machine.status.frozen:
            self._frozen = not self._frozen
            self._loop.post(Freeze(self._frozen))


def _report_loss(what: str, folder: str, error: RequestError) -> str:
    line = f"the engine has restarted without {what} from {folder}: {error.message}"
    log.error("%s", line)
    return line
