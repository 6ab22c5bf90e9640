"""Puts an engine together from its options."""

from dataclasses import dataclass

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.core.gate import Gate
from pelton_engine.core.plan import Capacity, StepRunner
from pelton_engine.loop import Loop
from pelton_engine.model.config import read_model_config
from pelton_engine.model.generation import read_generation_config
from pelton_engine.options import EngineOptions


@dataclass(frozen=True, slots=True)
class Description:
    """What was loaded. It is plain data, so a process without torch can hold it."""

    model: str
    device: str
    dtype: str
    repeatable: bool
    capacity: Capacity
    gate: Gate
    sliding_window: int | None = None  # set when it is what caps the context


@dataclass(frozen=True, slots=True)
class Loaded:
    description: Description
    runner: StepRunner
    loop: Loop


def load(options: EngineOptions) -> Loaded:
    folder = find_checkpoint(options.model, TOKENIZER_FILES, weights=True)
    config = read_model_config(folder)
    generation = read_generation_config(folder)

    # Importing torch takes seconds, which a mistake in the files above need not wait for.
    from pelton_engine.model.checkpoint import Checkpoint
    from pelton_engine.runtime.runner import Runner

    runner = Runner(Checkpoint(folder), options)
    context = runner.capacity.max_context
    description = Description(
        model=options.model,
        device=runner.device_name,
        dtype=runner.dtype_name,
        repeatable=runner.repeatable,
        capacity=runner.capacity,
        gate=Gate(config.vocab_size, context, generation.end_ids, generation.sampling),
        sliding_window=context if context == config.sliding_window else None,
    )
    return Loaded(description, runner, Loop(runner, runner.grammars, options.prefix_cache))
