"""Mistral: Llama, with an optional sliding window."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return with_windows(llama.describe(config), config)
