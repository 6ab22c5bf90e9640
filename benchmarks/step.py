"""Show where the time of a step goes on a GPU, kernel by kernel."""

import argparse
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.step_cases import StepBench, StepCase, parse_engine_options, seconds_per_step
from pelton_engine.core.request import Sampling
from pelton_engine.model.spec import Attention, GatedDeltaNet, ModelSpec, Moe

STEPS = {
    "1 sequence": StepCase([96]),
    "1 sequence, 4 drafts": StepCase([96], new=5, drafts=True),
    "1 at 32,768 tokens": StepCase([32_768]),
    "1 at 65,536 tokens": StepCase([65_536]),
    "1 at 65,536 tokens, 7 drafts": StepCase([65_536], new=8, drafts=True),
    "4 at 32,768 tokens": StepCase([32_768] * 4),
    "4 at 32,768 tokens, 7 drafts": StepCase([32_768] * 4, new=8, drafts=True),
    "32 sequences": StepCase([640] * 32),
    "256 sequences": StepCase([380 + 367 * i % 925 for i in range(256)], sampling=Sampling(0.6)),
    "256 rollouts": StepCase([1280] * 256, sampling=Sampling(1), shared=1024, sharers=16),
    "64 agents": StepCase([8384] * 64, sampling=Sampling(0.6), shared=8192, sharers=64),
    "4 prompts of 2,048": StepCase([0] * 4, new=2048),
}
# By the kernel that starts it: a part runs until the next one starts.
PARTS = {
    "begin_step": "other",
    "CascadeWork": "prefixes",
    "attention": "attention",
    "prepare_kernel": "recurrence",
    "add_rms_norm": "norms",
    "_rows_kernel": "routing",
    "race_slices": "sampling",
    "Mem": "other",
}
MIXER_COLUMNS = ("qkv", "prefixes", "attention", "recurrence", "output")
LAYER_COLUMNS = (*MIXER_COLUMNS, "routing", "gate_up", "down", "norms")
COLUMNS = (*LAYER_COLUMNS, "head", "sampling", "other")


def list_gemms(spec: ModelSpec) -> list[str]:
    """The part that each of a step's GEMMs belongs to."""
    gemms = []
    for layer in spec.layers:
        mixer, part = layer.mixer, layer.feed_forward
        if mixer:
            has_gate = isinstance(mixer, Attention) and mixer.output_gate
            has_two_inputs = has_gate or isinstance(mixer, GatedDeltaNet)
            gemms += ["qkv", "qkv", "output"] if has_two_inputs else ["qkv", "output"]
        if isinstance(part, Moe):
            if part.shared:
                gemms += ["gate_up", "down"]
            gemms += ["routing", "routing"] if part.shared_gate else ["routing"]
        if part:
            gemms += ["gate_up", "down"]
    return [*gemms, "head"]


def microseconds_by_part(launch: Callable[[], object], spec: ModelSpec) -> dict[str, float]:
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
    gemms = iter(list_gemms(spec))
    part = "other"
    for (before, _), (end, name) in pairwise(kernels[last_step - 1 :]):
        if re.search("nvjet|gemm", name):
            part = next(gemms)
        else:
            part = next((PARTS[key] for key in PARTS if key in name), part)
        parts[part] += end - before
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    bench = StepBench(parse_engine_options(parser)[1])
    warnings.filterwarnings("ignore", module="torch.profiler")
    print("| µs | Step |", " | ".join(COLUMNS), "|\n|---|---|" + "---|" * len(COLUMNS))
    for name, case in STEPS.items():
        if launch := bench.launcher(case):
            total, parts = seconds_per_step(launch), microseconds_by_part(launch, bench.spec)
            cells = " | ".join(f"{parts[column]:,.0f}" for column in COLUMNS)
            print(f"| {name} | {total * 1e6:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
