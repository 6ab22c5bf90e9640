"""Show where the time of a step goes on a GPU, kernel by kernel."""

import argparse
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice, pairwise
from typing import NamedTuple, cast

import torch
from torch.profiler import ProfilerActivity, profile

from pelton_cli.options import flags
from pelton_common.checkpoint import find_checkpoint
from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.cache.state import EMPTY, StateSteps
from pelton_engine.core.plan import PAGE_TOKENS, Admission, Span, StepPlan
from pelton_engine.core.request import Request, Sampling
from pelton_engine.engine import Engine
from pelton_engine.model.families import read_spec
from pelton_engine.model.spec import Attention, ModelSpec, Moe
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.runner import Runner


class StepCase(NamedTuple):
    contexts: list[int]  # each sequence's cached tokens
    new: int = 1
    temperature: float = 0.0
    shared: int = 0  # of the cached tokens, among each run of `sharers` sequences
    sharers: int = 1


STEPS = {
    "1 sequence": StepCase([96]),
    "1 sequence, 4 drafts": StepCase([96], new=5),
    "1 at 32,768 tokens": StepCase([32_768]),
    "32 sequences": StepCase([640] * 32),
    "256 sequences": StepCase([380 + 367 * i % 925 for i in range(256)], temperature=0.6),
    "256 rollouts": StepCase([1280] * 256, temperature=1, shared=1024, sharers=16),
    "64 agents": StepCase([8384] * 64, temperature=0.6, shared=8192, sharers=64),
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


def plan_step(case: StepCase) -> StepPlan:
    pages, spans, admissions = count(), [], []
    for slot, context in enumerate(case.contexts):
        if slot % case.sharers == 0:
            prefix = list(islice(pages, case.shared // PAGE_TOKENS))
        owned = prefix + list(islice(pages, pages_for(context + case.new) - len(prefix)))
        logit_rows = case.new if context else 1
        tokens = torch.randint(1000, (case.new,)).tolist()
        spans.append(Span(slot, context, tokens, owned, logit_rows))
        prompt = [0] * (context + case.new - logit_rows + 1)
        request = Request(slot, prompt, 8, Sampling(case.temperature))
        admissions.append(Admission(slot, request, ()))
    return StepPlan(0, spans, admissions)


def lay_out_states(spans: Sequence[Span]) -> StateSteps:
    """Each slot has its own state, half a page behind. A prompt saves it, and a decode does not."""
    bases = [max(0, span.start - PAGE_TOKENS // 2) for span in spans]
    sources = [span.slot if span.start else EMPTY for span in spans]
    saves = [(i, len(span.tokens), span.slot) for i, span in enumerate(spans) if not span.start]
    return StateSteps(bases, sources, saves)


def list_gemms(spec: ModelSpec) -> list[str]:
    """The part that each of a step's GEMMs belongs to."""
    products = []
    for layer in spec.layers:
        mixer, part = layer.mixer, layer.feed_forward
        products += ["qkv"] * (1 + (not isinstance(mixer, Attention) or mixer.output_gate))
        products.append("output")
        if isinstance(part, Moe):
            products += ["gate_up", "down"] * bool(part.shared) + ["routing"] * (
                1 + part.shared_gate
            )
        products += ["gate_up", "down"]
    return [*products, "head"]


def seconds_per_step(launch: Callable[[], object], repeats: int = 20) -> float:
    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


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
    products = iter(list_gemms(spec))
    part = "other"
    for (before, _), (end, name) in pairwise(kernels[last_step - 1 :]):
        if re.search("nvjet|gemm", name):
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
    profile_steps(
        Engine(options), read_spec(find_checkpoint(options.model)).within(options.max_context)
    )


def profile_steps(engine: Engine, spec: ModelSpec) -> None:
    runner = cast(Runner, engine.runner)
    if any(attention.window for attention in spec.attentions.values()):
        raise SystemExit("this benchmark lays out no windows; set --max-context within them")
    for layer in runner.kv:
        used = layer[:16_384]
        used.copy_(torch.randn(used.shape, dtype=torch.bfloat16, device="cuda"))

    print("| µs | Step |", " | ".join(COLUMNS), "|\n|---|---|" + "---|" * len(COLUMNS))
    for name, case in STEPS.items():
        first = plan_step(case)
        if first.spans[-1].new_pages[-1] >= runner.capacity.pages:
            continue
        if len(first.spans) > runner.capacity.slots:
            continue
        first = replace(first, groups=[lay_out_states(first.spans)] * bool(spec.recurrent_mixers))
        runner.launch(first).wait()
        spans = [span._replace(new_pages=()) for span in first.spans]
        launch = partial(runner.launch, StepPlan(1, spans, groups=first.groups))
        total, parts = seconds_per_step(launch), microseconds_by_part(launch, spec)
        cells = " | ".join(f"{parts[column]:,.0f}" for column in COLUMNS)
        print(f"| {name} | {total * 1e6:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
