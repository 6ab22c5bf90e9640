"""Time the scheduler's longest step while many requests wait for one prefix. It needs no model."""

import argparse
import gc
import random
import time
from array import array

from pelton_engine.core.cache.state import StatesSize
from pelton_engine.core.plan import Capacity, GroupSize, StepResult
from pelton_engine.core.request import Request
from pelton_engine.core.scheduler import Scheduler

GROUPS: dict[str, list[GroupSize]] = {"dense": [], "hybrid": [StatesSize(768)]}


def longest_plan(waiting: int, shared: int, groups: list[GroupSize]) -> float:
    """In seconds of processor time, from the first step until the last request has ended."""
    scheduler = Scheduler(Capacity(32_768, 256, 262_144, 8448, 2048, groups=groups))
    prefix, longest = _tokens(shared), 0.0
    for index in range(waiting + 1):
        scheduler.add(Request(index, prefix + _tokens(64), 16))
    while not scheduler.idle:
        started = time.thread_time()
        plan = scheduler.plan()
        longest = max(longest, time.thread_time() - started)
        if plan:
            scheduler.commit(StepResult([[0] * span.logit_rows for span in plan.spans]))
    return longest


def _tokens(count: int) -> "array[int]":
    return array("i", random.choices(range(1000), k=count))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--waiting", type=int, default=2048, help="default: %(default)s")
    args = parser.parse_args()
    gc.freeze()  # as the server does
    print("| Shared tokens |", " | ".join(f"{kind}, ms" for kind in GROUPS), "|\n|---|---|---|")
    for shared in (1024, 8192, 65_536):
        times = (1000 * longest_plan(args.waiting, shared, groups) for groups in GROUPS.values())
        print(f"| {shared:,} |", " | ".join(f"{each:.1f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
