"""Qwen3: Llama, with a norm over each q and k head."""

from pelton_engine.model.families import llama
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    config = config.with_values(head_dim=config.get("head_dim", 128))
    return llama.describe(config).with_mixers(head_norms=True)
