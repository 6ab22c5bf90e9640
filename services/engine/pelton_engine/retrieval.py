"""The parts of an engine whose model embeds or reranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pelton_common.checkpoint import MODULES, TOKENIZER_FILES, adapter_given_as, find_checkpoint
from pelton_common.errors import StartupError
from pelton_common.retrieval import EMBED, Retrieval
from pelton_engine.core.served import Served
from pelton_engine.fingerprint import describe_build, take_fingerprint
from pelton_engine.grammar.client import Grammars
from pelton_engine.loop import Loop
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.families import read_pooling_spec
from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions

if TYPE_CHECKING:
    from pelton_engine.control import Control
    from pelton_engine.runtime.pooling.startup import Started

_KV_OPTIONS = ("kv_dtype", "kv_cache_tokens", "memory_fraction", "kv_host_gb", "kv_disk")


class Parts(NamedTuple):
    started: "Started"
    loop: Loop
    control: "Control"
    notes: tuple[str, ...]


def read_served_spec(options: EngineOptions, retrieval: Retrieval) -> ModelSpec | TextEncoderSpec:
    """From the small files. It refuses the options that such a model cannot be served with."""
    spec = read_pooling_spec(find_checkpoint(options.model), retrieval)
    refused = {
        "--tensor-parallel": options.tensor_parallel > 1,
        "LoRA adapters": options.lora or options.max_loras or adapter_given_as(options.model),
        "drafts": options.speculate not in (None, "off") or options.draft_tokens,
        "--quantize": isinstance(spec, TextEncoderSpec) and options.quantize,
    }
    for name in filter(refused.get, refused):
        raise StartupError(
            f"{options.model} {retrieval.task}s, and cannot be served with {name}; start it without"
        )
    return spec


def load_parts(options: EngineOptions, retrieval: Retrieval) -> Parts:
    spec = read_served_spec(options, retrieval)  # before torch is imported, and gigabytes arrive
    folder = find_checkpoint(options.model, TOKENIZER_FILES, weights=not options.random_weights)

    from pelton_engine.control import PauseOnly
    from pelton_engine.runtime.pooling.startup import start_decoder, start_encoder

    is_encoder = isinstance(spec, TextEncoderSpec)
    if isinstance(spec, TextEncoderSpec):
        started = start_encoder(folder, options, retrieval, spec)
    else:
        started = start_decoder(folder, options, retrieval)
    runner, checker, facts = started
    grammars = Grammars(folder, checker.vocab_size, runner.capacity.slots)  # which never start
    loop = Loop(runner, grammars, options.prefix_cache and not is_encoder)
    served = Served(
        take_fingerprint(folder, options, checker, facts.device_name, facts.dtype_name),
        f"{describe_build(checker, facts.device_name)} {retrieval}",
    )
    notes = _notes(folder, options, retrieval, is_encoder, checker.max_context)
    return Parts(started, loop, PauseOnly(loop, served), (*facts.notes, *notes))


def _notes(
    folder: Path, options: EngineOptions, retrieval: Retrieval, is_encoder: bool, context: int
) -> Iterator[str]:
    if retrieval.task == EMBED and not (folder / MODULES).exists():
        yield f"there is no {MODULES}, so a vector is the mean over its tokens, and not normalized"
    if options.max_context and options.max_context > context:
        yield f"--max-context {options.max_context} is above what is served, so {context} is used"
    for name in _KV_OPTIONS if is_encoder else ():
        if getattr(options, name) != getattr(EngineOptions(), name):
            yield f"--{name.replace('_', '-')} has no effect, since this model keeps no KV cache"
