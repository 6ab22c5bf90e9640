"""Rank 0: a runner that has the other ranks run each plan with it."""

import weakref
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from pelton_common.errors import StartupError
from pelton_engine.core.plan import Admission, LaunchedStep, StepPlan, StepResult
from pelton_engine.core.request import Request, Sampling
from pelton_engine.options import EngineOptions
from pelton_engine.parallel.copier import LeaderCopier
from pelton_engine.parallel.processes import Followers
from pelton_engine.parallel.rank import Setup
from pelton_engine.parallel.updater import LeaderUpdater
from pelton_engine.runtime.device import choose_device
from pelton_engine.runtime.preflight import check_room
from pelton_engine.runtime.startup import open_source


class Leader:
    def __init__(self, folder: Path, options: EngineOptions, followers: Followers) -> None:
        self._followers = followers
        weakref.finalize(self, followers.stop)
        # A bad or oversized model is reported once, before any rank starts on it.
        source = open_source(folder, options)
        check_room(source.spec, options, source.quantization)
        setup = Setup(folder, options, choose_backend(options))
        followers.start(setup)
        join = partial(setup.join, followers.rendezvous, 0)
        # Only gloo waits here. A GPU is chosen for the calling thread alone.
        group = followers.meet(join) if setup.backend == "gloo" else join()
        followers.on_stop = group.abort
        runner, updater = setup.load(group)
        self._runner = runner
        self.updater = LeaderUpdater(updater, followers)
        followers.loaded = True
        self.device_name = f"{group.size} x {runner.device_name}"
        self.dtype_name = runner.dtype_name
        self.repeatable = runner.repeatable
        self.notes = runner.notes
        self.capacity = runner.capacity
        self.grammars = runner.grammars
        self.copier = LeaderCopier(runner.copier, followers, group.size) if runner.copier else None

    def launch(self, plan: StepPlan) -> LaunchedStep:
        with self._followers.together():
            admissions = list(map(_without_sampling, plan.admissions))
            self._followers.send(replace(plan, admissions=admissions, tower=None))
            return _Launched(self._runner.launch(plan), self._followers)


@dataclass(frozen=True, slots=True)
class _Launched:
    step: LaunchedStep
    followers: Followers

    def wait(self) -> StepResult:
        with self.followers.together():  # a step whose collectives were aborted has no result
            return self.step.wait()


def choose_backend(options: EngineOptions) -> str:
    if choose_device(options)[0].type == "cpu":
        return "gloo"
    if (found := torch.cuda.device_count()) < options.tensor_parallel:
        raise StartupError(
            f"--tensor-parallel {options.tensor_parallel} needs a GPU for each rank, and found "
            f"{found}; lower it, or check CUDA_VISIBLE_DEVICES"
        )
    return "nccl"


def _without_sampling(admission: Admission) -> Admission:
    """A follower's samples are never used: it needs only what decides the forward pass."""
    request = admission.request
    sampling = Sampling(temperature=0, prompt_logprobs=request.sampling.prompt_logprobs)
    bare = Request(
        request.id,
        request.prompt_ids,
        request.max_tokens,
        sampling,
        adapter=request.adapter,
        short_rope=request.short_rope,
        images=[replace(image, pixels=b"") for image in request.images],
    )
    return replace(admission, request=bare)
