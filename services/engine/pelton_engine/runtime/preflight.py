"""Refuses a model whose weights cannot fit, before any of them is read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from pelton_common.errors import StartupError
from pelton_engine.model.loading.quant.scheme import Quantization
from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.device import choose_device
from pelton_engine.runtime.memory import free_bytes

_Needs = Callable[[EngineOptions, torch.device], float]


def check_room(
    spec: ModelSpec, options: EngineOptions, quantization: Quantization | None = None
) -> None:
    if options.wrap_ops:  # the self-test keeps only one matrix of each shape
        return
    device = choose_device(options)[0]
    torch.cuda.empty_cache()  # an earlier engine of this process may have left its pool there
    needs = partial(_needed_bytes, spec, quantization)
    needed, free = needs(options, device), free_bytes(device)
    if needed <= free:
        return
    cures = [
        f"{cure} ({size / 1e9:,.1f} GB)"
        for cure, changed, place in _alternatives(spec, options, device, needs)
        if (size := needs(changed, place)) <= free_bytes(place)
    ]
    where = "on each GPU" if device.type == "cuda" else "of memory"
    raise StartupError(
        f"{options.model} needs {needed / 1e9:,.1f} GB {where} to load, and {free / 1e9:,.1f} GB "
        f"is free; {', or '.join(cures) or 'no flag saves enough, so use a smaller model'}"
    )


def weight_bytes(spec: ModelSpec, quantization: Quantization | None, options: EngineOptions) -> int:
    """Of all ranks together."""
    quantized = quantization.matrices(spec) if quantization else []
    others = spec.stored_parameters - sum(math.prod(shape) for _, shape in quantized)
    plain = _dtype_bytes(options)
    kept = sum(scheme.loaded_bytes(shape, plain) for scheme, shape in quantized)
    return kept + others * (1 if options.quantize else plain)


def _needed_bytes(
    spec: ModelSpec, quantization: Quantization | None, options: EngineOptions, device: torch.device
) -> float:
    """The weights, and one more layer for the copies that loading makes."""
    layer = spec.stored_parameters * _dtype_bytes(options) / len(spec.layers)
    gpus = options.tensor_parallel if device.type == "cuda" else 1  # a CPU's ranks share memory
    return (weight_bytes(spec, quantization, options) + layer) / gpus


def _dtype_bytes(options: EngineOptions) -> int:
    return 4 if options.dtype == "float32" else 2


def _alternatives(
    spec: ModelSpec, options: EngineOptions, device: torch.device, needs: _Needs
) -> Iterator[tuple[str, EngineOptions, torch.device]]:
    if device.type == "cpu":
        yield "drop --dtype float32", replace(options, dtype="auto"), device
        yield "use --quantize int8", replace(options, quantize="int8"), device
        return
    yield "use --quantize fp8", replace(options, quantize="fp8"), device
    for ranks in spec.rank_counts:
        split = replace(options, tensor_parallel=ranks)
        if needs(split, device) <= free_bytes(device):
            yield f"use --tensor-parallel {ranks}", split, device
            break
    if not options.quantize:
        yield "use --device cpu", options, torch.device("cpu")
