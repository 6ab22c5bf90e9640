"""Mistral: Llama, with an optional sliding window."""

from pelton_engine.model.families import llama
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.window_settings import with_windows


def describe(config: Settings) -> ModelSpec:
    return with_windows(llama.describe(config), config)
