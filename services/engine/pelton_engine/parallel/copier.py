"""Has every rank copy its own share of the cache. A copy is done where all of them have done it."""

from collections import defaultdict

from pelton_engine.core.copies import Copied, Copier, Copies
from pelton_engine.parallel.processes import Followers


class LeaderCopier:
    def __init__(self, own: Copier, followers: Followers, ranks: int) -> None:
        self._own, self._followers, self._ranks = own, followers, ranks
        self._reports: dict[int, list[Copied]] = defaultdict(list)

    def start(self, copies: Copies) -> None:
        with self._followers.together():
            self._followers.send(copies)
            self._own.start(copies)

    def finished(self, timeout: float) -> list[Copied]:
        finished = []
        for copied in [*self._own.finished(timeout), *self._followers.take_copied()]:
            self._reports[copied.number].append(copied)
            if len(self._reports[copied.number]) == self._ranks:
                numbers, done, stored, evicted, lacks_memory = zip(
                    *self._reports.pop(copied.number), strict=True
                )
                everywhere = list(map(all, zip(*done, strict=True)))
                counts = max(stored), sum(evicted)
                finished.append(Copied(numbers[0], everywhere, *counts, any(lacks_memory)))
        return finished
