"""Show where the time of a step goes on a GPU, kernel by kernel."""

import argparse
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import count, islice, pairwise
from typing import cast

import torch
from torch.profiler import ProfilerActivity, profile

from pelton_cli import flags
from pelton_engine.core.plan import PAGE_TOKENS, Admission, Span, StepPlan
from pelton_engine.core.request import Request, Sampling
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.runner import Runner

# Each sequence's cached tokens, its new ones, and the temperature.
STEPS = {
    "1 sequence": ([96], 1, 0.0),
    "1 sequence, 4 drafts": ([96], 5, 0.0),
    "1 at 32,768 tokens": ([32_768], 1, 0.0),
    "32 sequences": ([640] * 32, 1, 0.0),
    "256 sequences": ([380 + 367 * i % 925 for i in range(256)], 1, 0.6),
    "4 prompts of 2,048": ([0] * 4, 2048, 0.0),
}
# By the kernel that starts it: a part runs until the next one starts.
PARTS = {
    "begin_step": "other",
    "attention": "attention",
    "add_rms_norm": "norms",
    "race_slices": "sampling",
    "Mem": "other",
}
PROJECTIONS = ("qkv", "output", "gate_up", "down")


def plan_step(contexts: list[int], new: int, temperature: float) -> StepPlan:
    pages, spans, admissions = count(), [], []
    for slot, context in enumerate(contexts):
        owned = list(islice(pages, -(-(context + new) // PAGE_TOKENS)))
        logit_rows = new if context else 1
        tokens = torch.randint(1000, (new,)).tolist()
        spans.append(Span(slot, context, tokens, owned, logit_rows))
        prompt = [0] * (context + new - logit_rows + 1)
        admissions.append(Admission(slot, Request(slot, prompt, 8, Sampling(temperature)), ()))
    return StepPlan(0, spans, admissions)


def seconds_per_step(launch: Callable[[], object], repeats: int = 20) -> float:
    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def microseconds_by_part(launch: Callable[[], object], layers: int) -> dict[str, float]:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(3):  # by the last, the host is ahead of the device
            launch()
        torch.cuda.synchronize()
    kernels = sorted(
        (event.time_range.end, event.name)
        for event in trace.events() or ()
        if event.device_type.name == "CUDA"
    )
    last_step = max(i for i, (_, name) in enumerate(kernels) if "begin_step" in name)
    parts: dict[str, float] = defaultdict(float)
    products = iter([*PROJECTIONS * layers, "head"])
    part = "other"
    for (before, _), (end, name) in pairwise(kernels[last_step - 1 :]):
        if re.search("projection|nvjet|gemm", name):
            part = next(products)
        else:
            part = next((PARTS[key] for key in PARTS if key in name), part)
        parts[part] += end - before
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    flags.add_flags(parser, flags.MODEL + flags.ENGINE)
    options = flags.options_from(flags.parse(parser, None), EngineOptions)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    warnings.filterwarnings("ignore", module="torch.profiler")
    runner = cast(Runner, Engine(options).runner)
    pool = runner.kv
    for layer in pool:
        used = layer[:16_384]
        used.copy_(torch.randn(used.shape, dtype=torch.bfloat16, device="cuda"))

    columns = [
        "qkv",
        "attention",
        "output",
        "gate_up",
        "down",
        "norms",
        "head",
        "sampling",
        "other",
    ]
    print("| µs | Step |", " | ".join(columns), "|\n|---|---|" + "---|" * len(columns))
    for name, step in STEPS.items():
        first = plan_step(*step)
        runner.launch(first).wait()
        again = StepPlan(1, [span._replace(new_pages=()) for span in first.spans])

        def launch(plan: StepPlan = again) -> object:
            return runner.launch(plan)

        total, parts = seconds_per_step(launch), microseconds_by_part(launch, len(pool))
        cells = " | ".join(f"{parts[column]:,.0f}" for column in columns)
        print(f"| {name} | {total * 1e6:,.0f} | {cells} |")


if __name__ == "__main__":
    main()
