"""What loading a model on this machine would give, from its small files alone."""

from dataclasses import dataclass

import torch

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.assembly import check_ranks
from pelton_engine.core.copies import TierSizes
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.lora.initial import find_first_adapters
from pelton_engine.model.config.generation import read_generation_config
from pelton_engine.model.config.notes import model_notes
from pelton_engine.model.drafters.choice import choose_drafter
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.quant import read_quantization
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime import memory, preflight
from pelton_engine.runtime.cache.kv_cache import open_groups, unit_bytes
from pelton_engine.runtime.cache.sizing import read_limits, size_cache
from pelton_engine.runtime.cache.store import full_layers
from pelton_engine.runtime.cache.tiers.sizing import size_tiers


@dataclass(frozen=True, slots=True)
class Estimate:
    """Bytes are those of one GPU, or of the host."""

    device: str
    dtype: str
    weight_bytes: int
    free_bytes: int
    token_bytes: int  # in the KV cache
    cache_tokens: int
    tiers: TierSizes  # of all ranks together
    context: int  # the model's, or less if that is asked for
    notes: tuple[str, ...]


def estimate(options: EngineOptions) -> Estimate:
    """Raises the StartupError that loading would, unless the fault is in the weights' files."""
    folder = find_checkpoint(options.model, TOKENIZER_FILES)
    spec, ranks = read_spec(folder).within(options.max_context), options.tensor_parallel
    quantization = read_quantization(folder)
    check_ranks(spec, ranks)
    find_first_adapters(options)
    device, dtype = devices.choose_device(options)
    devices.check_support(spec, options, device)
    preflight.check_room(spec, options, quantization)

    gpus = ranks if device.type == "cuda" else 1
    drafter = choose_drafter(options, folder, spec)
    if drafter.drafter:
        devices.check_support(drafter.drafter.model, options, device)
    weight_bytes = preflight.weight_bytes(spec, quantization, options) // gpus
    weight_bytes += drafter.weight_bytes(options)
    of_a_rank = spec.share(ranks)
    limits = read_limits(of_a_rank, options, drafter.layers(spec))
    groups = open_groups(of_a_rank, limits)
    pages, units = size_cache(of_a_rank, options, groups, limits, pending=weight_bytes)
    return Estimate(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=devices.describe_dtypes(options, device, dtype, quantization),
        weight_bytes=weight_bytes,
        free_bytes=memory.free_bytes(device),
        token_bytes=memory.token_bytes(full_layers(spec, limits), limits.kv_dtype) // gpus,
        cache_tokens=pages * PAGE_TOKENS,
        tiers=size_tiers(options, unit_bytes(of_a_rank, limits), device),
        context=limits.context,
        notes=(
            *drafter.describe(options),
            *(store.explain(count) for store, count in units.items()),
            *model_notes(spec, read_generation_config(folder), options.max_context),
        ),
    )
