"""Moves units between the device and the disk tier's files."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import takewhile

import torch
from torch import Tensor

from pelton_engine.core.copies import Action, Copied
from pelton_engine.runtime.cache.tiers.folder import Folder
from pelton_engine.runtime.cache.tiers.lane import Batch, Job, Lane


class DiskTier:
    """A search has a thread of its own, so that a request with no hit waits for no copy."""

    def __init__(
        self,
        new_lane: Callable[[int], Lane],
        unit_bytes: Sequence[int],
        device: torch.device,
        folder: Folder,
    ) -> None:
        self.identity = b""  # of all that decides a unit's bits, beside its key
        self._unit_bytes, self._folder = unit_bytes, folder
        self._lanes = {Action.STORE: new_lane(1), Action.LOAD: new_lane(1)}
        self._buffers = {
            action: torch.empty(
                lane.staged_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda"
            )
            for action, lane in self._lanes.items()
        }
        self.workers = {action: lane.worker for action, lane in self._lanes.items()}
        self.workers[Action.FIND] = ThreadPoolExecutor(1, "kv-searches")
        self.workers[Action.STORE].submit(folder.trim, folder.limit)

    def run(self, job: Job) -> Copied:
        copy = job.copy
        prefix = self.identity + bytes([copy.kind])
        names = [sha256(prefix + key).digest() for key in copy.places]
        work = {Action.FIND: self._find, Action.STORE: self._store, Action.LOAD: self._load}
        moved = set(work[copy.action](job, names))
        done = [index in moved for index in range(len(names))]
        return Copied(copy.number, done, self._folder.stored_bytes, self._folder.evicted_bytes)

    def _find(self, job: Job, names: list[bytes]) -> Iterator[int]:
        kind, indices = job.copy.kind, range(len(names))
        pick = filter if kind else takewhile
        return pick(lambda index: self._folder.touch(names[index], self._unit_bytes[kind]), indices)

    def _store(self, job: Job, names: list[bytes]) -> Iterator[int]:
        """In order, so that the dates of the files follow it."""
        kind, units, lane = job.copy.kind, job.copy.units, self._lanes[Action.STORE]
        size = self._unit_bytes[kind]
        for indices in lane.split(kind, [i for i, unit in enumerate(units) if unit in job.intact]):
            lacking = [i for i in indices if not self._folder.touch(names[i], size)]
            if not lacking:
                continue
            rows = self._rows(job, len(lacking))
            lane.read(job, [Batch([units[index] for index in lacking], [rows])])
            pairs = zip(lacking, rows, strict=True)
            right = [(index, row) for index, row in pairs if units[index] in job.intact]
            yield from (i for i, row in right if self._folder.write(names[i], row.numpy().data))

    def _load(self, job: Job, names: list[bytes]) -> Iterator[int]:
        units, lane = job.copy.units, self._lanes[Action.LOAD]
        for indices in lane.split(job.copy.kind, list(range(len(units)))):
            if not job.intact:
                return
            rows = self._rows(job, len(indices))
            pairs = zip(indices, rows, strict=True)
            right = [i for i, row in pairs if self._folder.read(names[i], row.numpy().data)]
            lane.write(job, [Batch([units[index] for index in indices], [rows])])
            yield from right

    def _rows(self, job: Job, count: int) -> Tensor:
        size = self._unit_bytes[job.copy.kind]
        return self._buffers[job.copy.action][: count * size].view(count, size)
