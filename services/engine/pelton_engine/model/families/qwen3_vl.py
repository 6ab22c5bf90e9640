"""The text model of Qwen3-VL: Qwen3. For text, the three axes of its RoPE all hold the position."""

from pelton_engine.model.config.rope import without_rope_keys
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import multimodal, qwen3
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return multimodal.text_model(config, _describe_text, towers=("visual",))


def _describe_text(config: Settings) -> ModelSpec:
    config = config.with_defaults(rope_theta=500_000.0).with_values(use_sliding_window=False)
    return qwen3.describe(without_rope_keys(config, "mrope_section", "mrope_interleaved"))
