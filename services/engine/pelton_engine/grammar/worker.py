"""One worker's work: compiling its calls' grammars, and posting their masks in fair turns."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from heapq import heappop, heappush
from queue import SimpleQueue

import psutil

from pelton_common import heap
from pelton_common.channel import Channel
from pelton_engine.core.request import Constraint
from pelton_engine.grammar.bitmasks import Bitmasks, Stamp
from pelton_engine.grammar.matchers import Compiler, Grammar, Matcher
from pelton_engine.grammar.messages import (
    Advance,
    Begin,
    Compiled,
    Forced,
    Foresee,
    Ping,
    Place,
    Rejected,
    Release,
    ToWorker,
)

MEMORY_BYTES = 1 << 30  # for all of a worker's grammars
_COMPILERS = 4
_SPIN_SECONDS = 0.003  # between messages this close, sleeping would make masks late
_WORK_SECONDS = 0.0005  # between two looks at the channel
_TIDY_SECONDS = 0.5
_TOKENS_A_TURN = 256  # of a resumed request's output


@dataclass(slots=True, eq=False)
class _Call:
    id: int
    dropped: threading.Event = field(default_factory=threading.Event)
    grammar: Grammar | None = None
    rejection: Rejected | None = None  # for each of its tickets
    members: "dict[int, _Member]" = field(default_factory=dict)  # by ticket
    due: "deque[_Member]" = field(default_factory=deque)  # those with work to be done
    clock: float = 0.0  # it advances by the time that the call is given


@dataclass(slots=True, eq=False)
class _Member:
    begin: Begin
    call: _Call
    unread: list[int]  # tokens that its matcher has yet to consume
    matcher: Matcher | None = None
    place: Place | None = None
    mask: bytes = b""  # the next one, once it is posted
    draft: tuple[Sequence[int], int, int] | None = None  # drafts, their first row, its placing
    is_due: bool = False
    is_announced: bool = False


class Worker:
    """The call whose clock is furthest behind goes next, so a slow one makes only itself late."""

    def __init__(self, channel: Channel, bitmasks: Bitmasks, compiler: Compiler) -> None:
        self._channel = channel
        self._bitmasks = bitmasks
        self._compiler = compiler
        self._threads = ThreadPoolExecutor(_COMPILERS)
        self._compiled: SimpleQueue[tuple[_Call, Grammar | Exception]] = SimpleQueue()
        self._alarm, self._alarm_input = os.pipe()  # a byte for each of those
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._poll.register(self._alarm, select.POLLIN)
        self._spins = False
        self._calls: dict[int, _Call] = {}
        self._members: dict[int, _Member] = {}  # by ticket
        self._owners: dict[int, int] = {}  # tickets, by row of the bitmask buffer
        self._turns: list[tuple[float, int, _Call]] = []  # a heap of the calls with members due
        self._clock = 0.0
        self._placing_of_drafts = -1  # older ones' rows have been given to these
        self._process = psutil.Process()
        self._memory_limit = self._process.memory_info().rss + MEMORY_BYTES

    def serve(self) -> None:
        next_tidy = 0.0
        while True:
            for descriptor, _ in self._poll.poll(0) if self._turns else self._wait():
                if descriptor == self._alarm:
                    os.read(self._alarm, 1)
                    self._take_compiled(*self._compiled.get())
                else:
                    for message in self._channel.receive(0):
                        self._take(message)
            now = time.monotonic()
            while self._turns and time.monotonic() - now < _WORK_SECONDS:
                self._take_turn()
            if now > next_tidy:
                next_tidy = now + _TIDY_SECONDS
                self._tidy()

    def _wait(self) -> list[tuple[int, int]]:
        start = time.monotonic()
        while self._spins and time.monotonic() - start < _SPIN_SECONDS:
            if ready := self._poll.poll(0):
                return ready
            os.sched_yield()
        ready = self._poll.poll(_TIDY_SECONDS * 1000)
        self._spins = time.monotonic() - start < _SPIN_SECONDS
        return ready

    def _take(self, message: ToWorker) -> None:
        match message:
            case Advance(sampled):
                for ticket, token in sampled:
                    member = self._members[ticket]
                    member.unread.append(token)
                    member.mask, member.draft = b"", None
                    self._make_due(member)
            case Place(ticket):
                self._place(self._members[ticket], message)
            case Foresee(drafts, placing):
                self._placing_of_drafts = placing
                for ticket, drafted_tokens, row in drafts:
                    self._members[ticket].draft = (drafted_tokens, row, placing)
                    self._make_due(self._members[ticket])
            case Begin():
                self._begin(message)
            case Release(ticket):
                self._release(self._members.pop(ticket))
            case Ping():
                self._channel.send(message)

    def _begin(self, begin: Begin) -> None:
        if begin.constraint:
            self._calls[begin.call] = _Call(begin.call)
            self._threads.submit(self._compile, self._calls[begin.call], begin.constraint)
        call = self._calls[begin.call]
        member = _Member(begin, call, list(begin.output_ids))
        self._members[begin.ticket] = call.members[begin.ticket] = member
        if call.rejection:
            self._channel.send(call.rejection._replace(ticket=begin.ticket))
        self._make_due(member)

    def _compile(self, call: _Call, constraint: Constraint) -> None:
        """In a thread of its own."""
        if call.dropped.is_set():
            return
        try:
            self._compiled.put((call, self._compiler.compile(constraint, call.dropped)))
        except Exception as error:  # whatever it is, requests are waiting to hear of it
            self._compiled.put((call, error.with_traceback(None)))
        os.write(self._alarm_input, b"!")

    def _take_compiled(self, call: _Call, result: Grammar | Exception) -> None:
        if isinstance(result, Exception):
            self._fail(call, str(result) or repr(result), isinstance(result, ChildProcessError))
        elif call.dropped.is_set():
            self._compiler.give_back(result)
        else:
            call.grammar = result
            for member in call.members.values():
                self._make_due(member)

    def _place(self, member: _Member, place: Place) -> None:
        """The row's last owner may have been preempted with a mask still due."""
        last = self._members.get(self._owners.get(place.row, -1))
        if last and last.place and last.place.row == place.row:
            last.place = None
        member.place, member.mask, self._owners[place.row] = place, b"", place.ticket
        self._make_due(member)

    def _release(self, member: _Member) -> None:
        call, member.is_due = member.call, False
        del call.members[member.begin.ticket]
        if not call.members:
            del self._calls[call.id]
            call.dropped.set()
            if call.grammar:
                self._compiler.give_back(call.grammar)

    def _make_due(self, member: _Member) -> None:
        call = member.call
        if call.grammar and not member.is_due:
            if not call.due:
                call.clock = max(call.clock, self._clock)
                heappush(self._turns, (call.clock, call.id, call))
            member.is_due = True
            call.due.append(member)

    def _take_turn(self) -> None:
        self._clock, _, call = heappop(self._turns)
        member, grammar, start = call.due.popleft(), call.grammar, time.thread_time()
        if member.is_due and grammar:
            try:
                self._work(member, grammar)
            except ValueError as error:
                member.unread.clear()
                self._channel.send(Rejected(member.begin.ticket, str(error)))
            seconds = time.thread_time() - start
            call.clock += seconds
            if overdraft := grammar.charge(seconds):
                self._fail(call, overdraft)
            member.is_due = bool(member.unread)
            if member.is_due:
                call.due.append(member)
        if call.due:
            heappush(self._turns, (call.clock, call.id, call))

    def _work(self, member: _Member, grammar: Grammar) -> None:
        matcher = member.matcher = member.matcher or Matcher(grammar, member.begin)
        matcher.consume(member.unread[:_TOKENS_A_TURN])
        del member.unread[:_TOKENS_A_TURN]
        if member.unread:
            return
        if member.place:
            self._post(member, matcher, member.place)
        elif not member.is_announced:
            if matcher.state.is_error():
                raise ValueError("output_ids do not match it")
            member.is_announced = True
            self._channel.send(Compiled(member.begin.ticket))

    def _post(self, member: _Member, matcher: Matcher, place: Place) -> None:
        if not member.mask:
            member.mask = matcher.next_mask()
            self._bitmasks.post(place.row, Stamp(place.placing, matcher.position), member.mask)
            # The first is being sampled already, so only a longer run can give a draft.
            if member.begin.tell_forced and len(forced := matcher.state.compute_ff_tokens()) > 1:
                self._channel.send(Forced(place.ticket, matcher.position, forced))
        if member.draft:
            (drafted_tokens, row, placing), member.draft = member.draft, None
            if placing == self._placing_of_drafts:
                for index, mask in enumerate(matcher.masks_after(drafted_tokens, member.mask)):
                    self._bitmasks.post(
                        row + index, Stamp(placing, matcher.position + index + 1), mask
                    )

    def _fail(self, call: _Call, error: str, transient: bool = False) -> None:
        if call.grammar:
            call.grammar.is_spoilt = True
            self._compiler.give_back(call.grammar)
        call.grammar, call.rejection = None, Rejected(call.id, error, transient)
        for ticket, member in call.members.items():
            member.matcher = None
            self._channel.send(call.rejection._replace(ticket=ticket))

    def _tidy(self) -> None:
        self._compiler.tidy()
        if self._process.memory_info().rss <= self._memory_limit:
            return
        if not self._compiler.drop_spares():
            strains = {call: call.grammar.strain for call in self._calls.values() if call.grammar}
            total = f"{MEMORY_BYTES >> 20} MiB"
            for call in sorted(strains, key=strains.__getitem__)[-1 - len(strains) // 8 :]:
                self._fail(call, f"it is among the costliest of grammars that exceed {total}")
        heap.release()
