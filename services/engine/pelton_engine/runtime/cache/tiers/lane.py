"""A thread, and on a GPU its streams, on which copies run beside the steps."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_engine.core.copies import Copy
from pelton_engine.runtime.cache.tiers.units import Units

# A step's own copies may have to wait for one of this size.
_STAGED_BYTES = 1 << 25


class Job:
    """A copy that has been started. It follows the steps that have been launched so far."""

    def __init__(self, copy: Copy, device: torch.device) -> None:
        self.copy = copy
        self.intact = set(copy.units)  # the loop's thread takes out those that are withdrawn
        self.on_device = threading.Lock()  # held while it reads or writes the device's units
        self.after = torch.cuda.current_stream().record_event() if device.type == "cuda" else None


class Batch(NamedTuple):
    units: list[int]
    pieces: list[Tensor]  # on the host. Together they have a row of bytes for each unit


class Lane:
    """Units cross in batches, so that a copy engine moves long runs whatever the pool's layout."""

    def __init__(
        self,
        units_of: Callable[[int], Units],
        unit_bytes: Sequence[int],
        device: torch.device,
        streams: int,
    ) -> None:
        """On a GPU, each of `streams` has one batch under way."""
        self._units_of, self._unit_bytes = units_of, unit_bytes
        self.staged_bytes = max(_STAGED_BYTES, *unit_bytes)
        self.worker = ThreadPoolExecutor(1, "kv-copies")
        self._streams: list[torch.cuda.Stream] = []
        if device.type == "cuda":
            new_stream = partial(torch.cuda.Stream, device, priority=-1)
            self._streams = [new_stream() for _ in range(streams)]
            self.worker.submit(torch.cuda.set_stream, self._streams[0])  # and so its device
        shape = len(self._streams) or 1, self.staged_bytes
        self._staged = torch.empty(shape, dtype=torch.uint8, device=device)

    def split(self, kind: int, indices: list[int]) -> list[list[int]]:
        """Into batches."""
        most = self.staged_bytes // max(1, self._unit_bytes[kind])
        return [indices[first : first + most] for first in range(0, len(indices), most)]

    def read(self, job: Job, batches: Iterable[Batch]) -> None:
        """Fills the pieces. A unit's row is right if the unit is still intact afterwards."""
        self._cross(job, batches, self._read)

    def write(self, job: Job, batches: Iterable[Batch]) -> None:
        """A load is withdrawn whole, and only while it does not hold its lock."""
        self._cross(job, batches, self._write)

    def _cross(
        self, job: Job, batches: Iterable[Batch], move: Callable[[Units, Batch, Tensor], None]
    ) -> None:
        kind, streams = job.copy.kind, self._streams
        with job.on_device:
            if not job.intact:
                return
            if job.after:
                for stream in streams:
                    stream.wait_event(job.after)
            try:
                for turn, batch in zip(cycle(range(len(self._staged))), batches):
                    if streams:
                        torch.cuda.set_stream(streams[turn])
                    count, size = len(batch.units), self._unit_bytes[kind]
                    staged = self._staged[turn, : count * size].view(count, size)
                    move(self._units_of(kind), batch, staged)
            finally:
                for stream in streams:
                    sleeping = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                    stream.record_event(sleeping).synchronize()

    @staticmethod
    def _read(units: Units, batch: Batch, staged: Tensor) -> None:
        units.gather(batch.units, staged)
        for piece, rows in _pairs(batch, staged):
            _copy(rows, piece)

    @staticmethod
    def _write(units: Units, batch: Batch, staged: Tensor) -> None:
        for piece, rows in _pairs(batch, staged):
            _copy(piece, rows)
        units.scatter(batch.units, staged)


def _pairs(batch: Batch, staged: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(batch.pieces, staged.split_with_sizes([*map(len, batch.pieces)]), strict=True)


def _copy(source: Tensor, target: Tensor) -> None:
    if source.is_cuda or target.is_cuda:
        target.copy_(source, non_blocking=True)
    else:
        target.numpy()[:] = source.numpy()
