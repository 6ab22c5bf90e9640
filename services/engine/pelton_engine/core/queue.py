"""The sequences that are not running: in line, or parked on the one whose prefix they wait for."""

from bisect import bisect_left, insort
from operator import attrgetter

from pelton_engine.core.sequence import Sequence

_order = attrgetter("order")


class WaitingQueue:
    """A parked sequence costs a step nothing. It keeps its place in line for when it wakes."""

    def __init__(self) -> None:
        self.line: list[Sequence] = []  # in order
        # By the sequence that they wait for, and the positions that it must have published.
        self._parked: dict[Sequence, dict[int, set[Sequence]]] = {}
        self._parked_in: dict[Sequence, set[Sequence]] = {}

    def add(self, sequence: Sequence) -> None:
        insort(self.line, sequence, key=_order)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._parked_in:
            self._parked_in.pop(sequence).remove(sequence)
        else:
            del self.line[bisect_left(self.line, sequence.order, key=_order)]

    def park(self, sequence: Sequence, producer: Sequence, positions: int) -> None:
        self.remove(sequence)
        waiters = self._parked.setdefault(producer, {}).setdefault(positions, set())
        waiters.add(sequence)
        self._parked_in[sequence] = waiters

    def wake_served(self) -> None:
        """Wakes those whose prefixes have been published."""
        for producer, by_positions in list(self._parked.items()):
            for positions in [each for each in by_positions if each <= producer.published]:
                self._wake(by_positions.pop(positions))
            if not by_positions:
                del self._parked[producer]

    def wake_waiters_of(self, producer: Sequence) -> None:
        """It has ended or been preempted, so one of them must take its prefix over."""
        for waiters in self._parked.pop(producer, {}).values():
            self._wake(waiters)

    def _wake(self, waiters: set[Sequence]) -> None:
        for sequence in waiters:
            del self._parked_in[sequence]
        self.line += waiters
        self.line.sort(key=_order)
