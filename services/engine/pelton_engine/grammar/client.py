"""The loop's side of structured output. The grammar processes start when first needed."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pelton_engine.core.output import FinishReason, StepOutputs
from pelton_engine.core.request import Constraint, Request
from pelton_engine.grammar.bitmasks import Bitmasks
from pelton_engine.grammar.messages import (
    Advance,
    Begin,
    Forced,
    Foresee,
    Place,
    Rejected,
    Release,
    VocabularySource,
)
from pelton_engine.grammar.worker_pool import WorkerPool, worker_count

MASK_TIMEOUT = 20.0  # seconds that a worker may be silent; llguidance keeps a mask far below it
_PINGS = 20  # in that time
_DRAFT_ROWS = 64  # of the bitmask buffer, for each worker: the masks that follow drafted tokens


class Failure(NamedTuple):
    reason: FinishReason
    error: str
    transient: bool = False


_LOST = Failure(
    FinishReason.ERROR, "a grammar process ended unexpectedly; send the request again", True
)


@dataclass(slots=True, eq=False)
class _SharedGrammar:
    """The completions of one call have one, in one worker."""

    key: tuple[Hashable, Constraint]
    id: int
    worker: int
    users: int = 0


@dataclass(slots=True, eq=False)
class _Entry:
    request_id: int
    ticket: int  # unlike a request's ID, it is never used again
    shared: _SharedGrammar
    forced: Forced | None = None


class Grammars:
    """A request is `compile`d, comes up in `news`, is `place`d, `advance`s, and is `release`d.

    Nothing here waits for a mask. Each is posted on the `bitmasks` when it is ready.
    """

    def __init__(self, folder: Path, vocab_size: int, slots: int, cores: int = 1) -> None:
        self._folder, self._vocab_size, self._slots = folder, vocab_size, slots
        self._worker_rows = slots + _DRAFT_ROWS
        self._workers: WorkerPool | None = None
        self._worker_loads = [0] * worker_count(cores)
        self._serials = count()
        self._entries: dict[int, _Entry] = {}  # by request ID
        self._by_ticket: dict[int, _Entry] = {}  # those that their worker knows
        self._shared: dict[tuple[Hashable, Constraint], _SharedGrammar] = {}
        self._news: dict[int, Failure | None] = {}  # by request ID
        self._next_ping = 0.0

    @cached_property
    def bitmasks(self) -> Bitmasks:
        """Each worker has its own row for each slot, so no two write to one. The last is spare."""
        return Bitmasks(len(self._worker_loads) * self._worker_rows + 1, self._vocab_size)

    @property
    def in_use(self) -> bool:
        return bool(self._entries or (self._workers and self._workers.has_backlog))

    def compile(self, request: Request, tell_forced: bool = False) -> None:
        assert request.constraint is not None
        self._receive(0)  # in case a worker has died since it was last needed
        if self._workers is None:
            source = VocabularySource(self._folder, self._vocab_size, request.constraint.end_ids)
            self._workers = WorkerPool(len(self._worker_loads), source, self.bitmasks)
        ticket = next(self._serials)
        key = (ticket if request.call is None else request.call, request.constraint)
        if not (shared := self._shared.get(key)):
            worker = self._worker_loads.index(min(self._worker_loads))
            shared = self._shared[key] = _SharedGrammar(key, ticket, worker)
        constraint = None if shared.users else request.constraint
        shared.users += 1
        self._worker_loads[shared.worker] += 1
        self._entries[request.id] = self._by_ticket[ticket] = _Entry(request.id, ticket, shared)
        begin = Begin(
            ticket,
            shared.id,
            constraint,
            len(request.prompt_ids),
            request.output_ids,
            request.sampling.min_tokens,
            request.end_ids,
            tell_forced,
        )
        self._workers.send(shared.worker, begin)

    def news(self, timeout: float) -> dict[int, Failure | None]:
        """By request ID: None for a grammar that is now compiled, or why its request must end."""
        self._receive(timeout)
        if self._workers and (now := time.monotonic()) > self._next_ping:
            self._next_ping = now + MASK_TIMEOUT / _PINGS
            if self._workers.ping() >= _PINGS:
                self._lose_workers()
        news, self._news = self._news, {}
        return news

    def place(self, request_id: int, slot: int) -> tuple[int, int]:
        """Returns the row in which the request's masks will be, and their stamps' `placing`."""
        assert self._workers is not None
        entry = self._entries[request_id]
        row, placing = entry.shared.worker * self._worker_rows + slot, next(self._serials) % 2**31
        self._workers.send(entry.shared.worker, Place(entry.ticket, row, placing))
        return row, placing

    def advance(self, outputs: StepOutputs) -> None:
        """Asks for the mask that follows each new token."""
        tokens = list(zip(outputs.request_ids, outputs.token_ids, strict=True))
        tokens += [(each.request_id, token) for each in outputs.others for token in each.token_ids]
        by_worker: dict[int, list[tuple[int, int]]] = {}
        for request_id, token in tokens:
            if entry := self._entries.get(request_id):
                by_worker.setdefault(entry.shared.worker, []).append((entry.ticket, token))
        for worker, sampled in by_worker.items():
            assert self._workers is not None
            self._workers.send(worker, Advance(sampled))

    def foresee(self, drafts: Mapping[int, Sequence[int]]) -> dict[int, tuple[int, int]]:
        """Asks for the masks that follow drafts, as far as there are rows for them.

        By request ID, it returns the first of their rows and their stamps' `placing`.
        """
        assert self._workers is not None
        placing, found = next(self._serials) % 2**31, {}
        by_worker: dict[int, list[tuple[int, Sequence[int], int]]] = {}
        taken = [self._slots] * len(self._worker_loads)
        for request_id, drafted_tokens in drafts.items():
            entry = self._entries[request_id]
            worker = entry.shared.worker
            if taken[worker] + len(drafted_tokens) <= self._worker_rows:
                row = worker * self._worker_rows + taken[worker]
                taken[worker] += len(drafted_tokens)
                found[request_id] = (row, placing)
                by_worker.setdefault(worker, []).append((entry.ticket, drafted_tokens, row))
        for worker, own in by_worker.items():
            self._workers.send(worker, Foresee(own, placing))
        return found

    def forced(self, request_id: int, position: int) -> list[int]:
        """The tokens that the request's grammar is known to force from this position on."""
        entry = self._entries.get(request_id)
        if entry and entry.forced and entry.forced.position <= position:
            return entry.forced.tokens[position - entry.forced.position :]
        return []

    def release(self, request_id: int) -> None:
        """Forgets a request that has ended."""
        if entry := self._entries.pop(request_id, None):
            self._news.pop(request_id, None)
            shared = entry.shared
            self._worker_loads[shared.worker] -= 1
            if self._workers and self._by_ticket.pop(entry.ticket, None):
                self._workers.send(shared.worker, Release(entry.ticket))
                shared.users -= 1
                if not shared.users:
                    del self._shared[shared.key]

    def _receive(self, timeout: float) -> None:
        try:
            for message in self._workers.receive(timeout) if self._workers else ():
                if not (entry := self._by_ticket.get(message.ticket)):
                    continue  # it has ended meanwhile
                if isinstance(message, Forced):
                    entry.forced = message
                else:
                    rejected = isinstance(message, Rejected) and _refusal(entry, message)
                    self._news[entry.request_id] = rejected or None
        except ConnectionError:
            self._lose_workers()

    def _lose_workers(self) -> None:
        """Fails every request with a grammar. The next one starts the workers again."""
        assert self._workers is not None
        self._workers.stop()
        self._workers = None
        for entry in self._by_ticket.values():
            self._news[entry.request_id] = self._news.get(entry.request_id) or _LOST
        self._by_ticket.clear()
        self._shared.clear()


def _refusal(entry: _Entry, message: Rejected) -> Failure:
    if message.transient:
        return _LOST
    _, constraint = entry.shared.key
    return Failure(FinishReason.REFUSED, f"{constraint.kind} cannot be used: {message.error}")
