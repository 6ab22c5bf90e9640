"""Qwen2 and Qwen2.5: Llama, with a bias on q, k and v."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return with_late_windows(config).with_mixers(qkv_bias=True, output_bias=False)


def with_late_windows(config: Settings) -> ModelSpec:
    """Llama, with windows from some layer on. No published Qwen turns them on."""
    if not config.flag("use_sliding_window"):
        return llama.describe(config)
    first = config.number("max_window_layers", 28)
    return with_windows(llama.describe(config), config, lambda index: index >= first)
