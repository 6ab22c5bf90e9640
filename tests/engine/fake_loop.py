"""The loop process around a fake runner, so that the service starts with no torch.

The model's name is the JSON of this module's settings. Weights and adapters are folders that hold
a number, which is added to the seed of every token that they compute.
"""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from pelton_engine.assembly import Description, Loaded
from pelton_engine.core.checker import InvalidRequest, RequestChecker
from pelton_engine.core.served import Adapter, Freeze, LoadAdapter, Served, UpdateWeights
from pelton_engine.loop import Loop
from pelton_engine.service import loop_process
from tests.engine.control.faults import reach
from tests.engine.fake_runner import VOCAB_SIZE, FakeRunner


class PacedRunner(FakeRunner):
    step_seconds = 0.0
    weights = 0
    lora_slots = None

    def launch(self, plan):
        time.sleep(self.step_seconds)
        self.plans.clear()
        return super().launch(plan)

    def _run(self, span, history, result):
        request = self.requests[span.slot]
        seed = request.sampling.seed + self.weights + self.lora_slots.get(request.adapter, 0)
        self.requests[span.slot] = replace(request, sampling=replace(request.sampling, seed=seed))
        super()._run(span, history, result)
        self.requests[span.slot] = request


class FakeControl:
    def __init__(self, runner, loop):
        self.served = Served("0", lora_slots=2, max_rank=16)
        self._runner, self._loop = runner, loop

    def apply(self, command):
        if isinstance(command, Freeze):
            self._loop.frozen = command.frozen
        else:
            kept = {n: each for n, each in self.served.adapters.items() if n != command.name}
            self.served = replace(self.served, adapters=kept)
        return self.served

    def check(self, command, on_progress):
        reach("check", on_progress)
        folder = command.folder if isinstance(command, LoadAdapter) else command.weights
        if not Path(folder, "number").exists():
            raise InvalidRequest(f"{folder} holds no number")
        number, served = Path(folder, "number").read_text(), self.served
        if isinstance(command, UpdateWeights):
            served = replace(served, checkpoint=number, version=command.version, weight_dir=folder)
        else:
            adapter = Adapter(folder, 8, number, command.lora_slot)
            served = replace(served, adapters={**served.adapters, command.name: adapter})
        return SimpleNamespace(
            served=served, command=command, number=int(number), on_progress=on_progress
        )

    def commit(self, checked):
        if isinstance(checked.command, UpdateWeights):
            self._loop.clear_cache()
            self._runner.weights = checked.number
        else:
            self._runner.lora_slots[checked.command.lora_slot] = checked.number
        reach("write", checked.on_progress)
        self.served = checked.served
        return self.served


def load(options, on_failure):
    settings = json.loads(options.model)
    if warning := settings.pop("warning", None):
        logging.getLogger("pelton_engine.model").warning("%s", warning)
    time.sleep(settings.pop("load_seconds", 0))
    PacedRunner.step_seconds = settings.pop("step_seconds", 0)
    runner = PacedRunner(**settings)
    runner.lora_slots = {}
    checker = RequestChecker(VOCAB_SIZE, runner.capacity.max_context)
    loop = Loop(runner, runner.grammars)
    control = FakeControl(runner, loop)
    description = Description(
        "fake", "cpu", "int32", True, runner.capacity, checker, control.served
    )
    return Loaded(description, runner, loop, control)


if __name__ == "__main__":
    loop_process.main(load)
