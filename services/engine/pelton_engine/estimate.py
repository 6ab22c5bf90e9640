"""What loading a model on this machine would give, from its small files alone."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_common.retrieval import Retrieval
from pelton_engine.core.copies import TierSizes
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.lora.files import read_adapter
from pelton_engine.lora.initial import find_first_adapters
from pelton_engine.lora.slots import check_slots, slot_bytes
from pelton_engine.model.config.generation import read_generation_config
from pelton_engine.model.config.notes import model_notes
from pelton_engine.model.drafters.choice import Choice, choose_drafter
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.parameters import list_parameters, stored_shapes
from pelton_engine.model.loading.quant import QUANTIZATION_FILES, read_quantization
from pelton_engine.model.loading.updates import TensorSource
from pelton_engine.model.spec import ModelSpec
from pelton_engine.options import EngineOptions
from pelton_engine.parallel.counts import check_ranks
from pelton_engine.retrieval import read_served_spec
from pelton_engine.runtime import device as devices
from pelton_engine.runtime import memory, preflight
from pelton_engine.runtime.cache.kv_cache import open_groups, unit_bytes
from pelton_engine.runtime.cache.sizing import read_limits, size_cache
from pelton_engine.runtime.cache.store import full_layers
from pelton_engine.runtime.cache.tiers.sizing import size_tiers
from pelton_engine.runtime.speculative.loading import DEFAULT_SHARE
from pelton_engine.runtime.vision.sizing import choose_tower


@dataclass(frozen=True, slots=True)
class Estimate:
    """Bytes are those of one GPU, or of the host."""

    device: str
    dtype: str
    weight_bytes: int
    adapter_bytes: int  # of all LoRA slots
    free_bytes: int
    token_bytes: int  # in the KV cache
    cache_tokens: int
    tiers: TierSizes  # of all ranks together
    context: int  # the model's, or less if that is asked for
    notes: tuple[str, ...]


def estimate(options: EngineOptions) -> Estimate:
    """Raises the StartupError that loading would, unless the fault is in the weights' files."""
    folder = find_checkpoint(options.model, (*TOKENIZER_FILES, *QUANTIZATION_FILES))
    spec, ranks = read_spec(folder).within(options.max_context), options.tensor_parallel
    quantization = read_quantization(folder)
    check_ranks(spec, ranks)
    of_a_rank, (device, dtype) = spec.share(ranks), devices.choose_device(options)
    devices.check_support(of_a_rank, options, device)
    preflight.check_room(spec, options, quantization)

    here = ranks if device.type == "cpu" else 1  # the ranks that share one memory
    weight_bytes = preflight.weight_bytes(spec, quantization, options) * here // ranks
    drafter = _drafter(options, folder, spec, memory.free_bytes(device) - weight_bytes)
    weight_bytes += drafter.weight_bytes(options)
    adapter_bytes = _adapter_bytes(options, folder, spec, weight_bytes)
    limits = read_limits(of_a_rank, options, drafter.layers(spec))
    room = memory.free_bytes(device) - weight_bytes
    tower, tower_notes = choose_tower(folder, spec, options, limits, room)
    if tower:
        limits, weight_bytes = tower.adjust(limits), weight_bytes + tower.weight_bytes
    groups = open_groups(of_a_rank, limits)
    pending = weight_bytes + adapter_bytes + (tower.working_bytes if tower else 0)
    pages, units = size_cache(of_a_rank, options, groups, limits, pending=pending)
    return Estimate(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=devices.describe_dtypes(options, device, dtype, quantization),
        weight_bytes=weight_bytes,
        adapter_bytes=adapter_bytes,
        free_bytes=memory.free_bytes(device),
        token_bytes=here * memory.token_bytes(full_layers(of_a_rank, limits), limits.kv_dtype),
        cache_tokens=pages * PAGE_TOKENS,
        tiers=size_tiers(options, unit_bytes(of_a_rank, limits), device),
        context=limits.context,
        notes=(
            *_too_few_gpus(ranks, device),
            *tower_notes,
            *drafter.describe(options),
            *(store.explain(count) for store, count in units.items()),
            *model_notes(spec, read_generation_config(folder), options.max_context),
        ),
    )


def _drafter(options: EngineOptions, folder: Path, spec: ModelSpec, free_bytes: int) -> Choice:
    choice = choose_drafter(options, folder, spec)
    if choice.is_default and choice.weight_bytes(options) > DEFAULT_SHARE * free_bytes:
        return Choice(notes=choice.notes)
    if choice.drafter:
        devices.check_support(choice.drafter.model, options, devices.choose_device(options)[0])
    return choice


def _adapter_bytes(options: EngineOptions, folder: Path, spec: ModelSpec, taken: int) -> int:
    """It also checks the adapters that the engine would start with."""
    adapters, options = find_first_adapters(options)
    model = TensorSource(folder, spec, list_parameters(spec), {})
    for adapter in adapters.values():
        read_adapter(adapter, model, options.max_lora_rank or 0, reads_base=False)
    device, dtype = devices.choose_device(options)
    size = slot_bytes(model.table, options, dtype)
    size *= options.tensor_parallel if device.type == "cpu" else 1
    check_slots(options, size, memory.free_bytes(device) - taken)
    return size


def _too_few_gpus(ranks: int, device: torch.device) -> list[str]:
    """The rest is still worth knowing, for a machine that has more of the same card."""
    if device.type == "cuda" and (found := torch.cuda.device_count()) < ranks:
        return [f"serving it needs {ranks} such GPUs, and this machine has {found}"]
    return []


@dataclass(frozen=True, slots=True)
class RetrievalEstimate:
    device: str
    dtype: str
    weight_bytes: int
    free_bytes: int
    context: int
    width: int  # of its hidden states


def estimate_retrieval(options: EngineOptions, retrieval: Retrieval) -> RetrievalEstimate:
    spec = read_served_spec(options, retrieval)
    quantization = read_quantization(find_checkpoint(options.model, QUANTIZATION_FILES))
    device, dtype = devices.choose_device(options)
    if isinstance(spec, TextEncoderSpec):
        devices.check_encoder_support(spec.encoder, device)
        weight_bytes = sum(map(math.prod, stored_shapes(spec.table).values())) * dtype.itemsize
        spec = spec.outline.within(retrieval.max_tokens)
    else:
        devices.check_support(spec, options, device)
        preflight.check_room(spec, options, quantization)
        weight_bytes = preflight.weight_bytes(spec, quantization, options)
    return RetrievalEstimate(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=devices.describe_dtypes(options, device, dtype, quantization),
        weight_bytes=weight_bytes,
        free_bytes=memory.free_bytes(device),
        context=spec.within(options.max_context).positions,
        width=spec.hidden_size,
    )
