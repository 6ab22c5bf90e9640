"""Qwen3: Llama, with a norm over each q and k head."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import qwen2
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    config = config.with_values(head_dim=config.get("head_dim", 128))
    return qwen2.with_late_windows(config).with_mixers(head_norms=True)
