"""What the hardware can do, and so the most that each workload could reach."""

import platform
import time
from collections.abc import Callable

import torch

from benchmarks.settings import Settings
from benchmarks.shapes import Shape
from pelton_cli.bench.workloads import Workload


def measure_card() -> tuple[float, float]:
    """Bytes per second of a large copy, and FLOPs per second of a large GEMM."""
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    source = torch.randn(2**30 if gpu else 2**24, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    side = 8192 if gpu else 256
    left, right = source[: 2 * side**2].view(2, side, side)
    return bandwidth, 2 * side**3 / _seconds(lambda: left @ right.T)


def limits(settings: Settings) -> None:
    gpu = torch.cuda.is_available()
    name = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU"
    settings.report.note(hardware=name, torch=torch.__version__)
    bandwidth, flop_rate = measure_card()
    settings.report.add("limit", "copy_bandwidth", bandwidth / 1e9)
    settings.report.add("limit", "matmul_rate", flop_rate / 1e12)
    for workload in settings.workloads:
        for figure, value in limit(workload, settings.shape, bandwidth, flop_rate).items():
            settings.report.add("limit", figure, value)


def limit(workload: Workload, shape: Shape, bandwidth: float, flop_rate: float) -> dict[str, float]:
    """Prompts at the matmul rate, then one read of the weights and of the live KV per step.

    A shared prefix is computed once, and read once per step.
    """
    lengths, shared = workload.lengths, workload.shared_tokens
    repeats = len(lengths) - -(-len(lengths) // workload.sharers)
    flops = sum(shape.prompt_flops(prompt) for prompt, _ in lengths)
    flops -= repeats * shape.prompt_flops(shared)
    prefill = max(flops / flop_rate, shape.step_bytes() / bandwidth)
    steps = max(output for _, output in lengths) - 1
    keys = sum((output - 1) * (prompt + output / 2) for prompt, output in lengths)
    keys -= repeats * steps * shared
    cache = keys * shape.kv_bytes + sum(shape.window_bytes(*length) for length in lengths)
    cache += sum(output - 1 for _, output in lengths) * shape.state_bytes
    decode = (steps * shape.step_bytes(len(lengths)) + cache) / bandwidth
    return workload.figures_of(prefill, prefill + decode)


def _seconds(operation: Callable[[], object], repeats: int = 20) -> float:
    """Of one call, averaged over the second of two rounds."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            operation()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats
