"""The adapters that an engine starts with, and how much room it keeps for others."""

from dataclasses import replace
from pathlib import Path

from pelton_common.checkpoint import TOKENIZER_FILES, adapter_given_as, find_adapter
from pelton_common.errors import StartupError
from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.served import check_name
from pelton_engine.lora.config import read_adapter_config
from pelton_engine.options import EngineOptions

_USUAL_RANK = 16
_LARGEST_RANK = 1024


def find_first_adapters(options: EngineOptions) -> tuple[dict[str, Path], EngineOptions]:
    """Their folders by name, and the options with `max_loras` and `max_lora_rank` settled."""
    folders: dict[str, Path] = {}
    for name, path in options.lora.items():
        try:
            check_name(name)
        except InvalidRequest as error:
            raise StartupError(f"--lora: {error}") from None
        folders[name] = find_adapter(str(path))
    lora_slots = len(folders) if options.max_loras is None else options.max_loras
    if lora_slots < len(folders):
        raise StartupError(f"--lora gives {len(folders)} adapters, but --max-loras is {lora_slots}")
    if own := adapter_given_as(options.model, TOKENIZER_FILES):
        folders[""], lora_slots = own, lora_slots + 1
    ranks = [read_adapter_config(folder).largest_rank for folder in folders.values()]
    rank = options.max_lora_rank or max([_USUAL_RANK, *ranks])
    if not 0 < rank <= _LARGEST_RANK:
        raise StartupError(f"an adapter's rank must be from 1 to {_LARGEST_RANK}, not {rank}")
    return folders, replace(options, max_loras=lora_slots, max_lora_rank=rank if lora_slots else 0)
