"""What images take on the device, with no server: the tower's rate, and whole requests.

python -m benchmarks.tower FOLDER, where FOLDER has a config.json. The weights are random.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import profile

from benchmarks.parts.card import measure_card
from pelton_engine.core.vision.tower import Encode, TowerWork
from pelton_engine.engine import Engine, Image, SamplingParams
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.runner import Runner

_QUESTION_TOKENS = 24
_IN_A_ROW = 16


class Requests:
    """Each has an image that the engine has not seen, and a short question."""

    def __init__(self, engine: Engine, side: int) -> None:
        assert isinstance(engine.runner, Runner) and engine.capacity.tower, "it has no tower"
        self._engine, self._vision, self._side = engine, engine.runner.vision, side
        self._tower, self._pixels = engine.capacity.tower, random.randbytes(3 * side * side)
        rules = self._tower.rules
        self._length = (
            side // rules.cell * (side // rules.cell + rules.has_breaks) - rules.has_breaks
        )

    @property
    def tower_flops(self) -> int:
        """Of its encoder."""
        return 2 * self._tower.layers * self._tower.layer_work(self._image())

    def encode(self, count: int = 1) -> None:
        """One after another, each in a pass of its own."""
        encode = Encode(("", b""), self._image(), range(self._tower.layers))
        for _ in range(count):
            self._vision.encode(TowerWork([encode], frozenset()))

    def answer(self, count: int) -> None:
        prompt = [self._tower.rules.token] * (1 + self._length) + [0] * _QUESTION_TOKENS
        images = [[self._image()] for _ in range(count)]
        self._engine.generate([prompt] * count, SamplingParams(max_tokens=1), images=images)

    def _image(self) -> Image:
        place = self._side, self._side, 1, self._length
        return Image(*place, (127.5,) * 3, (127.5,) * 3, self._pixels, random.randbytes(32))


def seconds(work: Callable[[], None], runs: int) -> float:
    """The median, after one more run."""
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def profile_kernels(work: Callable[[], None]) -> tuple[float, list[tuple[float, int, str]]]:
    """Milliseconds in which the GPU was busy; and each kernel's share, launches and name.

    A kernel may start before the one before it ends. It counts from that end.
    """
    with profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    events = (e for e in recorded.events() if e.device_type.name == "CUDA")
    times, last_end = defaultdict[str, list[float]](list), 0.0
    for start, end, name in sorted((e.time_range.start, e.time_range.end, e.name) for e in events):
        times[name].append(max(0, end - max(start, last_end)) / 1e3)
        last_end = max(last_end, end)
    kernels = sorted(((sum(own), len(own), name) for name, own in times.items()), reverse=True)
    return sum(each[0] for each in kernels), kernels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tower", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--side", type=int, default=1024, help="of each image, in pixels")
    parser.add_argument("--requests", type=int, default=64, help="that come at once")
    args = parser.parse_args()
    flop_rate = measure_card()[1]
    options = EngineOptions(args.folder, random_weights=True, speculate="off")
    requests = Requests(Engine(options), args.side)
    burst = partial(requests.answer, args.requests)
    print(f"one request: {1e3 * seconds(partial(requests.answer, 1), 9):.1f} ms")
    print(f"{args.requests} at once: {1e3 * seconds(burst, 1):,.0f} ms")
    if torch.cuda.is_available():
        print(f"  of which on the device: {profile_kernels(burst)[0]:,.0f} ms")
    # This comes last, since it empties the cache of features behind the scheduler's back.
    tower = seconds(partial(requests.encode, _IN_A_ROW), 3) / _IN_A_ROW
    rate = requests.tower_flops / tower
    print(
        f"the tower: {1e3 * tower:.2f} ms, {rate / 1e12:.1f} TFLOP/s, "
        f"{rate / flop_rate:.0%} of the matmul rate of {flop_rate / 1e12:.1f}"
    )
    if torch.cuda.is_available():
        for milliseconds, count, name in profile_kernels(requests.encode)[1][:8]:
            print(f"  {milliseconds:6.2f} ms {count:4} x {name:.110}")


if __name__ == "__main__":
    main()
