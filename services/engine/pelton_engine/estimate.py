"""What loading a model on this machine would give, from its small files alone."""

from dataclasses import dataclass

import torch

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.loading import check_ranks
from pelton_engine.model.checkpoint import refuse_quantized
from pelton_engine.model.families import read_spec
from pelton_engine.model.generation import read_generation_config
from pelton_engine.model.notes import model_notes
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime import memory
from pelton_engine.runtime.room import check_room


@dataclass(frozen=True, slots=True)
class Estimate:
    """Bytes are those of one GPU, or of the host."""

    device: str
    dtype: str
    weight_bytes: int
    free_bytes: int
    token_bytes: int  # in the KV cache
    cache_tokens: int
    context: int  # the model's, or less if that is asked for
    notes: tuple[str, ...]


def estimate(options: EngineOptions) -> Estimate:
    """Raises the StartupError that loading would, unless the fault is in the weights' files."""
    folder = find_checkpoint(options.model, TOKENIZER_FILES)
    spec, ranks = read_spec(folder), options.tensor_parallel
    refuse_quantized(folder, "use the model's bf16, fp16 or fp32 original")
    check_ranks(spec, ranks)
    device, dtype = devices.choose_device(options)
    devices.check_support(spec, options, device)
    check_room(spec, options)

    gpus = ranks if device.type == "cuda" else 1
    weight_bytes = spec.stored_parameters * (1 if options.quantize else dtype.itemsize) // gpus
    kv_dtype = devices.choose_kv_dtype(options, dtype)
    of_a_rank = spec.with_mixers(kv_heads=spec.attention.kv_heads // ranks)
    pages = memory.pool_pages(of_a_rank, options, kv_dtype, device, pending=weight_bytes)
    return Estimate(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=devices.describe_dtypes(options, dtype),
        weight_bytes=weight_bytes,
        free_bytes=memory.free_bytes(device),
        token_bytes=memory.token_bytes(spec, kv_dtype) // gpus,
        cache_tokens=pages * PAGE_TOKENS,
        context=min(spec.max_context, options.max_context or spec.max_context),
        notes=tuple(model_notes(spec, read_generation_config(folder), options.max_context)),
    )
