"""The loop's side of structured output. The grammar processes start when first needed."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pelton_engine.core.output import FinishReason, StepOutputs
from pelton_engine.core.request import Request
from pelton_engine.grammar.board import Board, Stamp
from pelton_engine.grammar.lanes import Lanes, lane_count
from pelton_engine.grammar.messages import (
    Advance,
    Compile,
    Place,
    Rejected,
    Release,
    VocabularySource,
)

MASK_TIMEOUT = 20.0  # seconds; llguidance's own limits keep a mask far below it


class Failure(NamedTuple):
    reason: FinishReason
    error: str


_LOST = Failure(FinishReason.ERROR, "a grammar process ended unexpectedly; send the request again")


@dataclass(slots=True, eq=False)
class _Entry:
    request: Request
    ticket: int  # unlike a request's ID, it is never used again
    lane: int
    position: int  # of the next token
    slot: int = 0
    placing: int = 0
    asked_at: float = 0.0  # for the next token's mask


class Grammars:
    """A request is `compile`d, comes up in `news`, is `place`d, `advance`s, and is `release`d.

    Nothing here waits for a mask. Each is posted on the `board` when it is ready.
    """

    def __init__(self, folder: Path, vocab_size: int, slots: int, cores: int = 1) -> None:
        self._folder, self._vocab_size, self._slots = folder, vocab_size, slots
        self._lanes: Lanes | None = None
        self._lane_loads = [0] * lane_count(cores)
        self._serials = count()
        self._entries: dict[int, _Entry] = {}  # by request ID
        self._by_ticket: dict[int, _Entry] = {}  # those that their lane knows
        self._by_slot: dict[int, _Entry] = {}
        self._news: dict[int, Failure | None] = {}  # by request ID
        self._next_audit = 0.0

    @cached_property
    def board(self) -> Board:
        """Each lane has its own row for each slot, so no two write to one. The last is spare."""
        return Board(len(self._lane_loads) * self._slots + 1, self._vocab_size)

    @property
    def in_use(self) -> bool:
        return bool(self._entries)

    def compile(self, request: Request) -> None:
        assert request.constraint is not None
        self._receive(0)  # in case a lane has died since it was last needed
        if self._lanes is None:
            source = VocabularySource(self._folder, self._vocab_size, request.constraint.end_ids)
            self._lanes = Lanes(len(self._lane_loads), source, self.board)
        ticket, prompt_tokens = next(self._serials), len(request.prompt_ids)
        lane = self._lane_loads.index(min(self._lane_loads))
        self._lane_loads[lane] += 1
        entry = _Entry(request, ticket, lane, prompt_tokens + len(request.output_ids))
        self._entries[request.id] = self._by_ticket[ticket] = entry
        progress = (prompt_tokens, request.output_ids, request.sampling.min_tokens, request.end_ids)
        self._lanes.send(lane, Compile(ticket, request.constraint, *progress))

    def news(self, timeout: float) -> dict[int, Failure | None]:
        """By request ID: None for a grammar that is now compiled, or why its request must end."""
        self._receive(timeout)
        if (now := time.monotonic()) > self._next_audit:
            self._next_audit = now + MASK_TIMEOUT / 20
            if any(self._is_overdue(entry, now) for entry in self._by_slot.values()):
                self._lose_lanes()
        news, self._news = self._news, {}
        return news

    def place(self, request_id: int, slot: int) -> tuple[int, int]:
        """Returns the row in which the request's masks will be, and their stamps' `placing`."""
        assert self._lanes is not None
        entry = self._entries[request_id]
        self._vacate(entry)
        self._by_slot[slot] = entry
        entry.slot, entry.placing = slot, next(self._serials) % 2**31
        entry.asked_at = time.monotonic()
        self._lanes.send(entry.lane, Place(entry.ticket, self._row(entry), entry.placing))
        return self._row(entry), entry.placing

    def advance(self, outputs: StepOutputs) -> None:
        """Asks for the mask that follows each new token."""
        tokens = list(zip(outputs.request_ids, outputs.token_ids, strict=True))
        tokens += [(each.request_id, token) for each in outputs.others for token in each.token_ids]
        by_lane: dict[int, list[tuple[int, int]]] = {}
        now = time.monotonic()
        for request_id, token in tokens:
            if entry := self._entries.get(request_id):
                entry.position += 1
                entry.asked_at = now
                by_lane.setdefault(entry.lane, []).append((entry.ticket, token))
        for lane, sampled in by_lane.items():
            assert self._lanes is not None
            self._lanes.send(lane, Advance(sampled))

    def release(self, request_id: int) -> None:
        """Forgets a request that has ended."""
        if entry := self._entries.pop(request_id, None):
            self._news.pop(request_id, None)
            self._lane_loads[entry.lane] -= 1
            self._vacate(entry)
            if self._lanes and self._by_ticket.pop(entry.ticket, None):
                self._lanes.send(entry.lane, Release(entry.ticket))

    def _row(self, entry: _Entry) -> int:
        return entry.lane * self._slots + entry.slot

    def _vacate(self, entry: _Entry) -> None:
        if self._by_slot.get(entry.slot) is entry:
            del self._by_slot[entry.slot]

    def _is_overdue(self, entry: _Entry, now: float) -> bool:
        wanted = Stamp(entry.placing, entry.position)
        return now - entry.asked_at > MASK_TIMEOUT and self.board.stamp(self._row(entry)) != wanted

    def _receive(self, timeout: float) -> None:
        try:
            for message in self._lanes.receive(timeout) if self._lanes else ():
                if entry := self._by_ticket.get(message.ticket):  # else it has ended meanwhile
                    refused = isinstance(message, Rejected) and _refusal(entry.request, message)
                    self._news[entry.request.id] = refused or None
        except ConnectionError:
            self._lose_lanes()

    def _lose_lanes(self) -> None:
        """Fails every request with a grammar. The next one starts the lanes again."""
        assert self._lanes is not None
        self._lanes.stop()
        self._lanes = None
        for entry in self._by_ticket.values():
            self._news[entry.request.id] = self._news.get(entry.request.id) or _LOST
        self._by_ticket.clear()
        self._by_slot.clear()


def _refusal(request: Request, message: Rejected) -> Failure:
    assert request.constraint is not None
    error = f"{request.constraint.kind} cannot be used: {message.error}"
    return Failure(FinishReason.REFUSED, error)
