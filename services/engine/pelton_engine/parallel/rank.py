"""What every rank does to get its runner."""

from pathlib import Path
from typing import NamedTuple

import torch

from pelton_engine.options import EngineOptions
from pelton_engine.parallel.group import Group
from pelton_engine.parallel.updater import RankUpdater
from pelton_engine.runtime.device import choose_device
from pelton_engine.runtime.runner import Runner
from pelton_engine.runtime.startup import open_source, start_runner


class Setup(NamedTuple):
    folder: Path
    options: EngineOptions
    backend: str  # nccl or gloo

    def join(self, rendezvous: int, rank: int) -> Group:
        """Takes the rank's GPU, if there are any, and waits for the other ranks."""
        if choose_device(self.options)[0].type == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        return Group(self.backend, rendezvous, rank, self.options.tensor_parallel)

    def load(self, group: Group) -> tuple[Runner, RankUpdater]:
        whole = open_source(self.folder, self.options)
        runner, updater = start_runner(whole, self.options, group)
        return runner, RankUpdater(updater, whole, group)
