"""The frontend's calls of its loop: each gets one answer, or shows that it is getting on."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count

from pelton_common.children import BEAT_SECONDS
from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.served import Served
from pelton_engine.service import wire
from pelton_engine.service.pipe import Answer, Ask, Command, Errand, Progress

Pending = asyncio.Future[Served | InvalidRequest]


class LoopCalls:
    def __init__(self, send: Callable[[Sequence[Command]], None]) -> None:
        self._send = send
        self._tickets = count()
        self._pending: dict[int, Pending] = {}
        self._silent_beats = 0

    def post(self, errand: Errand) -> Pending:
        ticket = next(self._tickets)
        self._pending[ticket] = asyncio.get_running_loop().create_future()
        self._send([Ask(ticket, errand)])
        return self._pending[ticket]

    async def ask(self, errand: Errand) -> Served:
        """Raises RequestError if the loop refuses."""
        outcome = await asyncio.shield(self.post(errand))
        if isinstance(outcome, InvalidRequest):
            with wire.as_request_errors():
                raise outcome
        return outcome

    def hear(self, message: Answer | Progress) -> None:
        self._silent_beats = 0
        if isinstance(message, Answer):
            self._pending.pop(message.ticket).set_result(message.outcome)

    def count_beat(self) -> float:
        """Returns for how long a call has made no progress. The loop may be stepping meanwhile."""
        self._silent_beats = self._silent_beats + 1 if self._pending else 0
        return max(0, self._silent_beats - 1) * BEAT_SECONDS
