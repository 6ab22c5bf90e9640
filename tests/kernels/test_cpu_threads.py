"""The CPU kernels use the cores that they really have, and only while there is work."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from pelton_kernels.cpu import CpuOps
from pelton_kernels.cpu.threads import default_threads, quota_cores
from pelton_kernels.weights import Weight

V1, V2 = "4:memory:/other\n2:cpu,cpuacct:/pod/box\n", "0::/pod/box\n"
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000\n"}, []),
        (V2, {"pod/box/cpu.max": "250000 100000\n", "pod/cpu.max": "50000 100000\n"}, [3, 1]),
        (V2, {"cpu.max": "400000 100000\n"}, [4]),  # a container sees its own group as the root
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, [2]),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, []),
        ("", {}, []),
    ],
)
def test_quotas_are_read_from_both_kinds_of_control_group(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quota_cores(tmp_path)) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_affinity_bounds_the_threads(monkeypatch):
    def on_one_core():
        os.sched_setaffinity(threading.get_native_id(), [min(os.sched_getaffinity(0))])
        return default_threads()

    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(on_one_core).result() == 1


def test_workers_sleep_when_idle_and_end_with_their_ops():
    def cpu_seconds():
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

    before = cpu_seconds()
    ops = CpuOps(torch.float32, threads=4)
    workers = cpu_seconds().keys() - before.keys()
    assert len(workers) == 3
    ops.linear(torch.ones(1, 32), ops.pack(Weight(torch.ones(512, 32))))
    time.sleep(0.5)
    assert sum(cpu_seconds()[worker] for worker in workers) < 0.05
    del ops
    time.sleep(0.1)  # a joined thread stays listed for a moment
    assert not workers & cpu_seconds().keys()


def test_no_task_is_lost_with_more_threads_than_cores_and_several_callers():
    ops = CpuOps(torch.float32, threads=2 * os.cpu_count() + 1)
    weight = ops.pack(Weight(torch.ones(1000, 32)))

    def multiply(value):
        return (ops.linear(torch.full((2, 32), float(value)), weight) == 32 * value).all()

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(multiply, range(1000)))
