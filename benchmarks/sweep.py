"""Look for cliffs: time steps of many sizes on a GPU, and name each jump between neighbours."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.step_cases import (
    GREEDY,
    StepBench,
    StepCase,
    parse_engine_options,
    seconds_per_step,
)
from pelton_engine.core.request import Sampling

JUMP = 1.25
SAMPLINGS = {  # each adds one setting to the one before
    "greedy": GREEDY,
    "temperature": Sampling(0.7),
    "top-p": Sampling(0.7, top_p=0.8),
    "top-k": Sampling(0.7, 20, 0.8),
    "presence": (_QWEN := Sampling(0.7, 20, 0.8, presence_penalty=1.5)),
    "repetition": replace(_QWEN, repetition_penalty=1.1),
    "bias": replace(_QWEN, repetition_penalty=1.1, logit_bias={7: 1}),
    "logprobs": replace(_QWEN, repetition_penalty=1.1, logit_bias={7: 1}, logprobs=20),
}

Series = dict[str, StepCase]


def sizes(least: int, most: int) -> list[int]:
    """Five to a doubling, and one past each power of two, where paths tend to change."""
    ladder = {round(2 ** (step / 5)) for step in range(100)} | {2**bits + 1 for bits in range(20)}
    return sorted(size for size in ladder if least <= size <= most)


def every_series() -> Iterator[tuple[str, Series]]:
    def over(values: list[int], case: Callable[[int], StepCase]) -> Series:
        return {str(value): case(value) for value in values}

    def sharing(rows: int) -> Series:
        return over(sizes(2048, 120_000), lambda n: StepCase([n + 64] * rows, 1, GREEDY, n, rows))

    def contexts(rows: int) -> Series:
        return over(sizes(512, 120_000), lambda n: StepCase([n] * rows))

    yield "rows at 640 tokens", over(sizes(1, 256), lambda n: StepCase([640] * n))
    yield (
        "rows on 32,768 shared",
        over(sizes(1, 256), lambda n: StepCase([32_832] * n, shared=32_768, sharers=n)),
    )
    for rows in (1, 4, 48):
        yield f"context of {rows} rows", contexts(rows)
    for rows in (64, 256):
        yield f"prefix of {rows} rows", sharing(rows)
    yield "prompt", over(sizes(2, 4100), lambda n: StepCase([0], n))
    yield "prompt after 32,768", over(sizes(1, 1100), lambda n: StepCase([32_768], n))
    for rows in (1, 32, 256):
        cases = {name: StepCase([640] * rows, 1, each) for name, each in SAMPLINGS.items()}
        yield f"sampling of {rows} rows", cases


def milliseconds(launch: Callable[[], object]) -> float:
    """The lesser of two timings of about 25 ms, since a host's hiccup only ever adds."""
    first = seconds_per_step(launch, 2)
    return 1000 * min(first, seconds_per_step(launch, max(1, round(0.025 / first))))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for every timing")
    args, options = parse_engine_options(parser)
    bench, results, jumps = StepBench(options), dict[str, dict[str, float]](), 0
    for name, series in every_series():
        launchers = ((label, bench.launcher(case)) for label, case in series.items())
        times = results[name] = {label: milliseconds(run) for label, run in launchers if run}
        ratios = {(a, b): times[b] / times[a] for a, b in pairwise(times)}
        print(f"{name}: {min(times.values()):.2f} to {max(times.values()):.2f} ms", flush=True)
        for (a, b), ratio in ratios.items():
            if not 1 / JUMP <= ratio <= JUMP:
                jumps += 1
                print(f"  jump from {a} to {b}: {times[a]:.2f} to {times[b]:.2f} ms", flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1))
    print(f"{jumps} jumps of over {JUMP - 1:.0%}")
    return 1 if jumps else 0


if __name__ == "__main__":
    sys.exit(main())
