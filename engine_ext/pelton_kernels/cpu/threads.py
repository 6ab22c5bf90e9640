"""How many threads the CPU kernels should use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch


def default_threads() -> int:
    """torch's count (physical cores, or OMP_NUM_THREADS), within the affinity and the quota."""
    return min(torch.get_num_threads(), usable_cores())


def usable_cores() -> int:
    limits = [os.cpu_count() or 1, *quota_cores(Path("/"))]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits)


def quota_cores(root: Path) -> Iterator[int]:
    """The CPU quota, rounded up, of each control group that holds this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_read(root / "sys/fs/cgroup" / mount / folder / f) for f in files)
            with suppress(ValueError):  # no such file, or "max"
                quota, period = map(int, words.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
