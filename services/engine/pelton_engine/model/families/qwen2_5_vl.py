"""The text model of Qwen2.5-VL: Qwen2. For text, the three axes of its RoPE hold the position."""

from pelton_engine.model.config.rope import rope_section, without_rope_keys
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import multimodal, qwen2
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    return multimodal.text_model(config, _describe_text, towers=("visual",))


def _describe_text(config: Settings) -> ModelSpec:
    config = config.with_defaults(rope_theta=1_000_000.0, rms_norm_eps=1e-5)
    is_plain = rope_section(config).get("rope_type") == "mrope"
    types = ("type", "rope_type") if is_plain else ()
    return qwen2.describe(without_rope_keys(config, "mrope_section", *types))
