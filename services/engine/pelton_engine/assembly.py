"""Puts an engine together from its options."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint, read_json
from pelton_common.errors import CheckpointError
from pelton_common.retrieval import Retrieval, read_retrieval
from pelton_engine.core.checker import InvalidRequest, RequestChecker
from pelton_engine.core.output import Load
from pelton_engine.core.plan import Capacity, StepRunner
from pelton_engine.core.served import LoadAdapter, Served
from pelton_engine.core.speculative.acceptance import SyntheticAcceptance
from pelton_engine.core.speculative.host import CopyingDrafter
from pelton_engine.core.speculative.policy import FixedPolicy, MeasuredPolicy
from pelton_engine.core.speculative.speculator import Speculation
from pelton_engine.fingerprint import describe_build, take_fingerprint
from pelton_engine.loop import Loop
from pelton_engine.lora.initial import find_first_adapters
from pelton_engine.model.config.generation import read_generation_config
from pelton_engine.model.config.notes import model_notes
from pelton_engine.model.drafters.choice import choose_drafter
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.quant import QUANTIZATION_FILES, read_quantization
from pelton_engine.options import EngineOptions
from pelton_engine.parallel.counts import check_ranks
from pelton_engine.parallel.processes import Followers
from pelton_engine.retrieval import load_parts
from pelton_engine.self_test import check_new_card

if TYPE_CHECKING:
    from pelton_engine.control import Control
    from pelton_engine.parallel.leader import Leader
    from pelton_engine.runtime.runner import Runner
    from pelton_engine.runtime.updater import WeightUpdater

OnFailure = Callable[[Exception], None]


@dataclass(frozen=True, slots=True)
class Description:
    """What was loaded. It is plain data, so a process without torch can hold it."""

    model: str
    device: str
    dtype: str
    repeatable: bool
    capacity: Capacity
    checker: RequestChecker
    served: Served = field(default_factory=Served)  # at the start
    notes: tuple[str, ...] = ()  # for the log: what a user would not expect
    load: Load = field(default_factory=Load)  # at the start


@dataclass(frozen=True, slots=True)
class Loaded:
    description: Description
    runner: StepRunner
    loop: Loop
    control: "Control | None" = None


def load(options: EngineOptions, on_failure: OnFailure = lambda _: None) -> Loaded:
    """`on_failure` hears of a lost rank at once, in any thread. A step would raise the same."""
    small_files = find_checkpoint(options.model, QUANTIZATION_FILES)
    if retrieval := read_retrieval(small_files):
        return _load_retrieval(options, small_files, retrieval)
    spec, _ = read_spec(small_files), read_quantization(small_files)  # before torch is imported
    check_ranks(spec, options.tensor_parallel)
    drafter = choose_drafter(options, small_files, spec)
    folders = [small_files, find_checkpoint(drafter.model or options.model)]
    if not options.random_weights and not all(any(each.glob("*.safetensors")) for each in folders):
        _check_before_download(options)
    check_new_card(options)
    adapters, options = find_first_adapters(options)
    folder = find_checkpoint(options.model, TOKENIZER_FILES, weights=not options.random_weights)
    if drafter.model and not options.random_weights:  # once, and not by every rank
        find_checkpoint(drafter.model, weights=True)
    generation = read_generation_config(folder, adapters.get(""))
    runner, updater = _load_runner(folder, options, on_failure)
    context, tower = runner.capacity.max_context, runner.capacity.tower
    checker = RequestChecker(spec.vocab_size, context, generation.end_ids, generation.sampling)
    checker = replace(checker, image_rules=tower.rules if tower else None)
    loop = Loop(runner, runner.grammars, options.prefix_cache, _speculation(options, runner))
    control = _take_control(folder, options, runner, updater, loop, checker)
    for lora_slot, (name, adapter) in enumerate(adapters.items()):
        try:
            control.apply(LoadAdapter(name, str(adapter), lora_slot))
        except InvalidRequest as error:
            raise CheckpointError(str(error)) from None
    description = Description(
        model=options.model,
        device=runner.device_name,
        dtype=runner.dtype_name,
        repeatable=runner.repeatable,
        capacity=runner.capacity,
        checker=checker,
        served=control.served,
        notes=(*runner.notes, *model_notes(spec, generation, options.max_context)),
        load=loop.load,
    )
    return Loaded(description, runner, loop, control)


def _check_before_download(options: EngineOptions) -> None:
    """As `pelton check` does. Weights that are already here meet the same checks as they load."""
    from pelton_engine.estimate import estimate
    from pelton_engine.parallel.leader import choose_backend

    estimate(options)
    choose_backend(options)


def _load_retrieval(options: EngineOptions, folder: Path, retrieval: Retrieval) -> Loaded:
    if not options.random_weights and not any(folder.glob("*.safetensors")):
        from pelton_engine.estimate import estimate_retrieval

        estimate_retrieval(options, retrieval)  # refuses what it can before the download
    check_new_card(options)
    (runner, checker, facts), loop, control, notes = load_parts(options, retrieval)
    names = (options.model, facts.device_name, facts.dtype_name)
    description = Description(
        *names, facts.repeatable, runner.capacity, checker, control.served, notes, loop.load
    )
    return Loaded(description, runner, loop, control)


def _load_runner(
    folder: Path, options: EngineOptions, on_failure: OnFailure
) -> "tuple[Runner | Leader, WeightUpdater]":
    """Importing torch takes seconds, which a mistake in a config need not wait for."""
    if options.tensor_parallel > 1:
        followers = Followers(options.tensor_parallel, on_failure)
        with followers.together():
            from pelton_engine.parallel.leader import Leader

            leader = Leader(folder, options, followers)
            return leader, leader.updater

    from pelton_engine.model.ranks import Ranks
    from pelton_engine.runtime.preflight import check_room
    from pelton_engine.runtime.startup import open_source, start_runner

    source = open_source(folder, options)
    check_room(source.spec, options, source.quantization)
    return start_runner(source, options, Ranks())


def _take_control(
    folder: Path,
    options: EngineOptions,
    runner: "Runner | Leader",
    updater: "WeightUpdater",
    loop: Loop,
    checker: RequestChecker,
) -> "Control":
    from pelton_engine.control import Control

    names = (runner.device_name, runner.dtype_name)
    fingerprint_of = partial(
        take_fingerprint,
        options=replace(options, random_weights=False),
        checker=checker,
        device=runner.device_name,
        dtype=runner.dtype_name,
        usual_config=read_json(folder / "config.json"),
    )
    served = Served(
        take_fingerprint(folder, options, checker, *names),
        describe_build(checker, runner.device_name),
        lora_slots=options.max_loras or 0,
        max_rank=options.max_lora_rank or 0,
    )
    return Control(loop, updater, served, fingerprint_of)


def _speculation(options: EngineOptions, runner: "Runner | Leader") -> Speculation | None:
    if options.speculate == "off":
        return None
    count, tokens = options.draft_tokens, options.synthetic_acceptance
    return Speculation(
        CopyingDrafter(runner.grammars.forced),
        FixedPolicy(count) if count else MeasuredPolicy(runner.capacity),
        SyntheticAcceptance(tokens) if tokens else None,
    )
