"""The host tier's memory, which is taken a chunk at a time as places are first written."""

import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any

import psutil
import torch
from torch import Tensor

from pelton_engine.core.copies import Action, Copied
from pelton_engine.runtime.cache.tiers.lane import Batch, Job, Lane
from pelton_engine.runtime.memory import allocate

_CHUNK_BYTES = 1 << 25  # pinning holds up the steps' launches, for a time that follows the size
_STREAMS = 2  # one batch crosses while the other's kernel waits for a multiprocessor
_MAKERS = 4  # threads; one faults memory in more slowly than a GPU prefills
_LEFT_FREE = 1 / 10  # of the machine's memory, which other engines may have counted on too


class HostTier:
    def __init__(
        self,
        new_lane: Callable[[int], Lane],
        unit_bytes: Sequence[int],
        device: torch.device,
        units: Sequence[int],
    ) -> None:
        self._lanes = {Action.STORE: new_lane(_STREAMS), Action.LOAD: new_lane(_STREAMS)}
        self.workers = {action: lane.worker for action, lane in self._lanes.items()}
        self._unit_bytes, self._pins = unit_bytes, device.type == "cuda"
        self._chunk_units = [max(1, _CHUNK_BYTES // max(1, size)) for size in unit_bytes]
        self._chunks: dict[tuple[int, int], Future[Tensor]] = {}  # by kind and number
        self._in_use: set[tuple[int, int]] = set()
        self._units = units
        index = torch.cuda.current_device() if self._pins else -1  # which names no GPU
        self._makers = ThreadPoolExecutor(_MAKERS, "kv-memory", torch.cuda.set_device, (index,))

    def run(self, job: Job) -> Copied:
        copy, lane = job.copy, self._lanes[job.copy.action]
        live = [index for index, unit in enumerate(copy.units) if unit in job.intact]
        placed = [index for index in live if self._has_memory(copy.kind, copy.places[index])]
        placed.sort(key=copy.places.__getitem__)
        cross = lane.read if copy.action is Action.STORE else lane.write
        cross(job, (self._batch(job, indices) for indices in lane.split(copy.kind, placed)))
        moved = job.intact.intersection(copy.units[index] for index in placed)
        done = [unit in moved for unit in copy.units]
        return Copied(copy.number, done, lacks_memory=len(placed) < len(live))

    def _batch(self, job: Job, indices: list[int]) -> Batch:
        copy = job.copy
        places = [copy.places[index] for index in indices]
        return Batch([copy.units[index] for index in indices], [*self._runs(copy.kind, places)])

    def _runs(self, kind: int, places: list[int]) -> Iterator[Tensor]:
        size = self._chunk_units[kind]
        runs = groupby(enumerate(places), lambda each: (each[1] // size, each[1] - each[0]))
        for (chunk, _), run in runs:
            rows = [place % size for _, place in run]
            yield self._chunks[kind, chunk].result()[rows[0] : rows[-1] + 1]

    def _has_memory(self, kind: int, place: int) -> bool:
        """Places are first used in order, so the next few chunks are made meanwhile."""
        size = self._chunk_units[kind]
        if (kind, place // size) not in self._in_use:
            machine = psutil.virtual_memory()
            if machine.available < _LEFT_FREE * machine.total:
                return False
            self._in_use.add((kind, place // size))
            for first in range(place - place % size, self._units[kind], size)[: 2 * _MAKERS]:
                if (kind, first // size) not in self._chunks:
                    shape = min(size, self._units[kind] - first), self._unit_bytes[kind]
                    self._chunks[kind, first // size] = self._makers.submit(self._new_chunk, *shape)
        return True

    def _new_chunk(self, units: int, size: int) -> Tensor:
        memory = allocate([max(1, units * size)], torch.uint8, torch.device("cpu"))
        if self._pins:
            memory.numpy()[:: mmap.PAGESIZE] = 0  # or the driver would fault it in, under its lock
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
            weakref.finalize(self, _unpin, runtime, memory).atexit = False
        return memory[: units * size].view(units, size)


def _unpin(runtime: Any, memory: Tensor) -> None:
    runtime.cudaHostUnregister(memory.data_ptr())
