"""Mistral: Llama, with an optional sliding window."""

from pelton_engine.model.families import llama
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return llama.describe(config, windowed=True)
