"""Qwen3-VL's text model: Qwen3 or its MoE. For text, RoPE's three axes all hold the position."""

from pelton_engine.model.config.rope import without_rope_keys
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import multimodal, qwen3, qwen3_moe
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return multimodal.text_model(config, lambda text: qwen3.describe(_plain(text)), ("visual",))


def describe_moe(config: Settings) -> ModelSpec:
    def describe_text(text: Settings) -> ModelSpec:
        return qwen3_moe.describe(_plain(text).with_values(norm_topk_prob=True))

    return multimodal.text_model(config, describe_text, ("visual",))


def _plain(config: Settings) -> Settings:
    config = config.with_defaults(rope_theta=500_000.0).with_values(use_sliding_window=False)
    return without_rope_keys(config, "mrope_section", "mrope_interleaved")
