"""Granite 3: Llama, with multipliers on the embedding, the scores, the residual and the logits."""

from dataclasses import replace

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import llama
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return replace(
        llama.describe(config).with_mixers(scale=config.positive("attention_multiplier", 1)),
        embedding_scale=config.positive("embedding_multiplier", 1),
        residual_scale=config.positive("residual_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
    )
