"""Qwen2 and Qwen2.5: Llama, with a bias on q, k and v."""

from pelton_engine.model.families import llama
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return llama.describe(config).with_mixers(qkv_bias=True, output_bias=False)
