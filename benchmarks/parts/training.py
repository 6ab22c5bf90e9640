"""What trainers wait for, on the embedded Engine: adapters, an update, and a sleep."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.parts.embedded import send
from benchmarks.settings import Settings
from pelton_cli.bench.workloads import WORKLOADS
from pelton_common.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pelton_engine.engine import Engine
from pelton_engine.lora.files import adaptable
from pelton_engine.model.loading.parameters import Table, list_parameters, stored_shapes
from pelton_engine.runtime.device import choose_device

ADAPTERS, RANK = 8, 16


def adapters(settings: Settings) -> None:
    """To be set beside the `embedded` part's chat32, whose engine has no room for adapters."""
    with tempfile.TemporaryDirectory() as folder:
        table = list_parameters(settings.shape.spec)
        lora = {str(n): _save_adapter(Path(folder, str(n)), table) for n in range(ADAPTERS)}
        engine = Engine(replace(settings.engine_options(), lora=lora))
    chat32 = WORKLOADS["chat32"].scaled(settings.scale)
    names = [str(index % ADAPTERS) for index in range(len(chat32.lengths))]
    for name, run in (("lora", partial(send, adapter=names)), ("lora_idle", send)):
        settings.measure("embedded", replace(chat32, name=f"chat32_{name}"), partial(run, engine))


def update(settings: Settings) -> None:
    """From bf16 tensors that are on the device already, so the model has to fit there twice."""
    options, spec = settings.engine_options(), settings.shape.spec
    table, device = list_parameters(spec), choose_device(options)[0]
    if spec.tied_embeddings:
        del table["head"]
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
        for name, shape in stored_shapes(table).items()
    }
    engine = Engine(options)

    def nap() -> None:
        engine.sleep()
        engine.wake()

    for name, work in (("update", partial(engine.update_weights, tensors)), ("sleep_wake", nap)):
        runs = [_milliseconds(work) for _ in range(settings.runs + 1)][1:]
        settings.report.add("embedded", name, statistics.median(runs), runs)


def _milliseconds(work: Callable[[], None]) -> float:
    """Each of them returns only when the device has finished."""
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def _save_adapter(folder: Path, table: Table) -> str:
    """For every projection, in peft's layout."""
    tensors = {}
    for name, (outputs, inputs) in stored_shapes(adaptable(table)).items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 50
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return str(folder)
