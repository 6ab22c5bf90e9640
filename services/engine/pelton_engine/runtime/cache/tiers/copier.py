"""Runs the scheduler's copies between the device and the tiers below it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

import torch

from pelton_engine.core.copies import DISK, HOST, Action, Copied, Copies, TierSizes
from pelton_engine.runtime.cache.tiers.disk import DiskTier
from pelton_engine.runtime.cache.tiers.folder import Folder
from pelton_engine.runtime.cache.tiers.host import HostTier
from pelton_engine.runtime.cache.tiers.lane import Job, Lane
from pelton_engine.runtime.cache.tiers.units import Units

log = logging.getLogger(__name__)


class Copier:
    """Of one rank's share. A copy that fails costs hits, and nothing else."""

    def __init__(
        self,
        sizes: TierSizes,
        folder: str | None,
        units_of: Callable[[int], Units],
        unit_bytes: Sequence[int],
        device: torch.device,
        identify: Callable[[], bytes],
    ) -> None:
        self._finished: SimpleQueue[Copied] = SimpleQueue()
        self.report: Callable[[Copied], None] = self._finished.put  # called from any thread
        self._device, self._identify = device, identify
        self._jobs: dict[int, Job] = {}
        self._has_failed = False
        new_lane = partial(Lane, units_of, unit_bytes, device)
        self._tiers: dict[str, HostTier | DiskTier] = {}
        if sizes.host_units:
            self._tiers[HOST] = HostTier(new_lane, unit_bytes, device, sizes.host_units)
        if folder:
            files = Folder(Path(folder), sizes.disk_bytes)
            self._tiers[DISK] = DiskTier(new_lane, unit_bytes, device, files)
        self.note_weights()

    def start(self, copies: Copies) -> None:
        for job in list(self._jobs.values()):
            if not job.intact.isdisjoint(units := copies.withdrawn[job.copy.kind]):
                with job.on_device if job.copy.action is Action.LOAD else nullcontext():
                    job.intact.difference_update(units)
        for copy in copies.started:
            job = self._jobs[copy.number] = Job(copy, self._device)
            self._tiers[copy.tier].workers[copy.action].submit(self._run, job)

    def finished(self, timeout: float) -> list[Copied]:
        finished: list[Copied] = []
        with suppress(Empty):
            while True:
                finished.append(self._finished.get(bool(timeout) and not finished, timeout))
        return finished

    def stop(self) -> None:
        """Withdraws every copy."""
        for job in list(self._jobs.values()):
            with job.on_device:
                job.intact.clear()

    def note_weights(self) -> None:
        """Call this whenever they have changed. It reads them all, if there is a disk tier."""
        if isinstance(disk := self._tiers.get(DISK), DiskTier):
            disk.identity = self._identify()

    def _run(self, job: Job) -> None:
        copy = job.copy
        try:
            copied = self._tiers[copy.tier].run(job)
        except Exception as error:
            if not self._has_failed:
                log.warning("a copy for the KV cache's %s tier failed: %r", copy.tier, error)
            self._has_failed = True
            copied = Copied(copy.number, [False] * len(copy.places))
        del self._jobs[copy.number]
        self.report(copied)
