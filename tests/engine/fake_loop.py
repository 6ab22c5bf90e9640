"""The loop process around a fake runner, so that the service starts with no torch.

The model's name is the JSON of this module's settings.
"""

import json
import logging
import time

from pelton_engine.assembly import Description, Loaded
from pelton_engine.core.checker import RequestChecker
from pelton_engine.loop import Loop
from pelton_engine.service import loop_process
from tests.engine.fake_runner import VOCAB_SIZE, FakeRunner


class PacedRunner(FakeRunner):
    step_seconds = 0.0

    def launch(self, plan):
        time.sleep(self.step_seconds)
        self.plans.clear()
        return super().launch(plan)


def load(options, on_failure):
    settings = json.loads(options.model)
    if warning := settings.pop("warning", None):
        logging.getLogger("pelton_engine.model").warning("%s", warning)
    time.sleep(settings.pop("load_seconds", 0))
    PacedRunner.step_seconds = settings.pop("step_seconds", 0)
    runner = PacedRunner(**settings)
    checker = RequestChecker(VOCAB_SIZE, runner.capacity.max_context)
    description = Description("fake", "cpu", "int32", True, runner.capacity, checker)
    return Loaded(description, runner, Loop(runner, runner.grammars))


if __name__ == "__main__":
    loop_process.main(load)
