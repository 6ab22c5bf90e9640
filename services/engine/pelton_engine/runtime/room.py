"""Refuses a model whose weights cannot fit, before any of them is read."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from pelton_common.errors import StartupError
from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.device import choose_device
from pelton_engine.runtime.memory import free_bytes


def check_room(spec: ModelSpec, options: EngineOptions) -> None:
    device = choose_device(options)[0]
    torch.cuda.empty_cache()  # an earlier engine of this process may have left its pool there
    needed, free = _needed_bytes(spec, options, device), free_bytes(device)
    if needed <= free:
        return
    cures = [
        f"{cure} ({size / 1e9:,.1f} GB)"
        for cure, changed, place in _alternatives(spec, options, device)
        if (size := _needed_bytes(spec, changed, place)) <= free_bytes(place)
    ]
    where = "on each GPU" if device.type == "cuda" else "of memory"
    raise StartupError(
        f"{options.model} needs {needed / 1e9:,.1f} GB {where} to load, and {free / 1e9:,.1f} GB "
        f"is free; {', or '.join(cures) or 'no flag saves enough, so use a smaller model'}"
    )


def _needed_bytes(spec: ModelSpec, options: EngineOptions, device: torch.device) -> float:
    """The weights, and one more layer for the copies that loading makes."""
    plain = 4 if options.dtype == "float32" else 2
    gpus = options.tensor_parallel if device.type == "cuda" else 1  # a CPU's ranks share memory
    kept = 1 if options.quantize else plain
    return spec.stored_parameters * (kept + plain / len(spec.layers)) / gpus


def _alternatives(
    spec: ModelSpec, options: EngineOptions, device: torch.device
) -> Iterator[tuple[str, EngineOptions, torch.device]]:
    if device.type == "cpu":
        yield "drop --dtype float32", replace(options, dtype="auto"), device
        yield "use --quantize int8", replace(options, quantize="int8"), device
        return
    yield "use --quantize fp8 on a Hopper GPU", replace(options, quantize="fp8"), device
    for ranks in spec.rank_counts:
        split = replace(options, tensor_parallel=ranks)
        if _needed_bytes(spec, split, device) <= free_bytes(device):
            yield f"use --tensor-parallel {ranks}", split, device
            break
    if not options.quantize:
        yield "use --device cpu", options, torch.device("cpu")
