"""The loop's side of structured output. The grammar process starts when it is first needed."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, NamedTuple

from pelton_engine.core.output import FinishReason
from pelton_engine.core.request import Request
from pelton_engine.grammar.messages import (
    Advance,
    Advanced,
    Compile,
    Compiled,
    Masks,
    Ready,
    Release,
    map_masks,
    mask_words,
)

_MASK_TIMEOUT = 20.0  # seconds; llguidance's own limits keep a step far below it
_LOST = "the grammar process ended unexpectedly; send the request again"

Pairs = Sequence[tuple[int, int]]


class Failure(NamedTuple):
    reason: FinishReason
    error: str


class _Process:
    def __init__(self, folder: Path, vocab_size: int, rows: int) -> None:
        self.connection, theirs = Pipe()
        self.backlog: list[Compile] | None = []  # until it is ready, sending could block
        self.unanswered = 0  # Advance messages
        with theirs, _shared_file() as memory:
            memory.truncate(rows * mask_words(vocab_size) * 4)
            self.masks = map_masks(memory.fileno(), vocab_size)
            descriptors = [theirs.fileno(), memory.fileno()]
            arguments = map(str, [*descriptors, vocab_size, folder])
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "pelton_engine.grammar.process", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        self.stop = weakref.finalize(self, _stop, child)

    def send(self, message: Compile | Advance | Release) -> None:
        if self.backlog is not None and isinstance(message, Compile):
            self.backlog.append(message)
            return
        with suppress(ConnectionError):  # the next read finds out
            self.connection.send(message)


class Grammars:
    """A request is `compile`d, is returned by `compiled`, gets `masks`, and is `release`d."""

    def __init__(self, folder: Path, vocab_size: int, rows: int) -> None:
        self._settings = (folder, vocab_size, rows)
        self._process: _Process | None = None
        self._next_ticket = count()
        self._tickets: dict[int, int] = {}  # by request ID
        self._requests: dict[int, Request] = {}  # by ticket, as are the next three
        self._compiling: set[int] = set()
        self._live: set[int] = set()  # those with a matcher in the process
        self._failures: dict[int, Failure] = {}
        self._done: list[int] = []  # compiled or failed, and not yet returned by `compiled`
        self._filling: Pairs = ()  # the rows of the latest `advance`

    def ticket(self, request_id: int) -> int:
        """Unlike a request's ID, it is never used again."""
        return self._tickets[request_id]

    def compile(self, request: Request) -> None:
        assert request.constraint is not None
        self._receive_waiting(0)  # in case the process has died since it was last needed
        ticket = self._tickets[request.id] = next(self._next_ticket)
        self._requests[ticket] = request
        self._compiling.add(ticket)
        self._process = self._process or _Process(*self._settings)
        limits = (request.sampling.min_tokens, request.end_ids)
        self._process.send(Compile(ticket, request.constraint, request.output_ids, *limits))

    def compiled(self, timeout: float) -> list[tuple[Request, Failure | None]]:
        self._receive_waiting(timeout)
        done, self._done = self._done, []
        return [(self._requests[t], self._failures.get(t)) for t in done if t in self._requests]

    def advance(self, sampled: Pairs, rows: Pairs) -> None:
        """Consumes (ticket, token) pairs, then starts to fill a row for each (ticket, row)."""
        live, self._filling = self._live, rows
        sampled = [(ticket, token) for ticket, token in sampled if ticket in live and token >= 0]
        wanted = [(ticket, row) for ticket, row in rows if ticket in live]
        if self._process and (sampled or wanted):
            self._process.send(Advance(sampled, wanted))
            self._process.unanswered += 1

    def masks(self, rows: Pairs) -> Masks | None:
        """Waits for these rows. Those of failed grammars allow nothing; None if all have failed."""
        if rows != self._filling:
            self.advance([], rows)
        self._filling = ()
        while (process := self._process) and process.unanswered:
            if self._receive(process, _MASK_TIMEOUT) is None:
                self._lose(process)
        if process is None:
            return None
        for ticket, row in rows:
            if ticket not in self._live:
                process.masks[row] = 0
        return process.masks

    def release(self, request_id: int) -> Failure | None:
        """Forgets a request that has ended. Returns what went wrong with its grammar, if it did."""
        ticket = self._tickets.pop(request_id, None)
        if ticket is None:
            return None
        del self._requests[ticket]
        self._compiling.discard(ticket)
        if self._process and ticket in self._live:
            self._live.remove(ticket)
            self._process.send(Release(ticket))
        return self._failures.pop(ticket, None)

    def _receive_waiting(self, timeout: float) -> None:
        while self._process and self._receive(self._process, timeout) is not None:
            timeout = 0

    def _receive(self, process: _Process, timeout: float) -> Ready | Compiled | Advanced | None:
        try:
            if not process.connection.poll(timeout):
                return None
            message: Ready | Compiled | Advanced = process.connection.recv()
        except (EOFError, ConnectionError):
            self._lose(process)
            return None
        if isinstance(message, Ready):
            backlog, process.backlog = process.backlog or [], None
            for request in backlog:
                process.send(request)
        elif isinstance(message, Compiled):
            self._take_compiled(process, message)
        else:
            process.unanswered -= 1
            for ticket in message.errors.keys() & self._live:
                self._refuse(ticket, message.errors[ticket])
        return message

    def _take_compiled(self, process: _Process, message: Compiled) -> None:
        ticket, error = message
        if ticket not in self._compiling:  # cancelled meanwhile
            if not error:
                process.send(Release(ticket))
            return
        self._compiling.remove(ticket)
        self._done.append(ticket)
        if error:
            self._refuse(ticket, error)
        else:
            self._live.add(ticket)

    def _refuse(self, ticket: int, error: str) -> None:
        constraint = self._requests[ticket].constraint
        assert constraint is not None
        message = f"{constraint.kind} cannot be used: {error}"
        self._failures[ticket] = Failure(FinishReason.REFUSED, message)

    def _lose(self, process: _Process) -> None:
        """Fails the requests that depend on the process. The next one starts another."""
        process.stop()
        self._process = None
        for ticket in self._compiling | self._live:
            self._failures.setdefault(ticket, Failure(FinishReason.ERROR, _LOST))
        self._done += self._compiling
        self._compiling.clear()
        self._live.clear()


def _shared_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("masks"), "r+b")
    return tempfile.TemporaryFile()


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait()
