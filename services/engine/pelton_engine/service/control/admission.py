"""Holds requests back while the engine is paused or changing, and gives each its weights."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from pelton_common.errors import Code, RequestError
from pelton_engine.core.request import Request
from pelton_engine.core.served import Served
from pelton_engine.service import wire
from pelton_engine.service.control.state import StateMachine

CALL_COMPLETIONS = 512  # that are still let in, once the first of their call is


class Arrival(NamedTuple):
    request: Request
    adapter: str

    @property
    def call(self) -> Hashable:
        return (self.request.call, self.adapter) if self.request.call else self.request.id


class Passed(NamedTuple):
    request: Request
    version: int
    fingerprint: str


@dataclass(slots=True)
class _Call:
    """Its later completions follow the first, so that one reply has one version."""

    key: Hashable
    served: Served
    passed: int = 0
    inside: int = 0


class AdmissionControl:
    def __init__(self, served: Served, machine: StateMachine) -> None:
        self.served = served
        self.held: dict[int, Arrival] = {}  # by request ID, in order
        self.lost_adapters: dict[str, str] = {}  # why a restart has not restored each
        self._machine = machine
        self._inside: dict[int, tuple[_Call, int]] = {}  # the loop's requests, and their LoRA slots
        self._calls: dict[Hashable, _Call] = {}
        self._left = asyncio.Event()

    @property
    def inside(self) -> list[int]:
        return list(self._inside)

    @property
    def busy_lora_slots(self) -> set[int]:
        return {lora_slot for _, lora_slot in self._inside.values()}

    def enter(self, arrival: Arrival) -> Passed | None:
        """None if it is held. Raises RequestError if it cannot run."""
        request, adapter = arrival
        call = self._calls.get(arrival.call)
        if not call or call.passed == CALL_COMPLETIONS:
            if self._machine.status.holds(adapter):
                self.held[request.id] = arrival
                return None
            call = _Call(arrival.call, self.served)
        if lost := self.lost_adapters.get(adapter):
            raise RequestError(lost, Code.UNAVAILABLE)
        with wire.as_request_errors():
            request = call.served.bind(request, adapter)
        call.passed += 1
        call.inside += 1
        self._calls[call.key], self._inside[request.id] = call, (call, request.adapter)
        return Passed(request, call.served.version, call.served.fingerprint_with(adapter))

    def leave(self, request_id: int) -> None:
        call, _ = self._inside.pop(request_id)
        call.inside -= 1
        if not call.inside and self._calls.get(call.key) is call:
            del self._calls[call.key]
        self._left.set()

    def has_inside(self, lora_slot: int | None) -> bool:
        return bool(self._inside) if lora_slot is None else lora_slot in self.busy_lora_slots

    async def emptied(self, lora_slot: int | None) -> None:
        while self.has_inside(lora_slot):
            self._left.clear()
            await self._left.wait()
