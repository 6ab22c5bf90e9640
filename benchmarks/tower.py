"""What images take on the device, with no server: the tower's rate, and whole requests.

python -m benchmarks.tower FOLDER, where FOLDER has a config.json. The weights are random.
"""

import argparse
import random
import statistics
import time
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

    def encode(self) -> None:
        encode = Encode(("", b""), self._image(), range(self._tower.layers))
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


def kernel_times(work: Callable[[], None]) -> list[tuple[float, int, str]]:
    """Milliseconds on the GPU, launches and name, longest first."""
    with profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    events = recorded.key_averages()
    return sorted(((e.self_device_time_total / 1e3, e.count, e.key) for e in events), reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tower", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--side", type=int, default=1024, help="of each image, in pixels")
    parser.add_argument("--requests", type=int, default=64, help="that come at once")
    args = parser.parse_args()
    flop_rate = measure_card()[1]
    requests = Requests(Engine(EngineOptions(args.folder, random_weights=True)), args.side)
    burst = partial(requests.answer, args.requests)
    print(f"one request: {1e3 * seconds(partial(requests.answer, 1), 9):.1f} ms")
    print(f"{args.requests} at once: {1e3 * seconds(burst, 1):,.0f} ms")
    if torch.cuda.is_available():
        print(f"  of which on the device: {sum(each[0] for each in kernel_times(burst)):,.0f} ms")
    tower = seconds(requests.encode, 9)  # last, since it empties the cache behind the scheduler
    rate = requests.tower_flops / tower
    print(
        f"the tower: {1e3 * tower:.2f} ms, {rate / 1e12:.1f} TFLOP/s, "
        f"{rate / flop_rate:.0%} of the matmul rate of {flop_rate / 1e12:.1f}"
    )
    for milliseconds, count, name in (
        kernel_times(requests.encode)[:14] if torch.cuda.is_available() else ()
    ):
        print(f"  {milliseconds:6.2f} ms {count:4} x {name:.110}")


if __name__ == "__main__":
    main()
