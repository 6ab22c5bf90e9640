"""Ministral 3: Llama, with queries that grow with the position. It comes with a vision tower."""

from pelton_engine.model.config.rope import rope_section, without_rope_keys
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import mistral, multimodal
from pelton_engine.model.spec import ModelSpec, QueryGrowth

_RATE = "llama_4_scaling_beta"


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5, sliding_window=None)
    rope = rope_section(config)
    growth = QueryGrowth(rope.number(_RATE), rope.count("original_max_position_embeddings"))
    spec = mistral.describe(without_rope_keys(config, _RATE))
    return spec.with_mixers(query_growth=growth)


def describe_multimodal(config: Settings) -> ModelSpec:
    """Mistral Small 3.1 has the same towers around an older text model."""
    text = config.section("text_config")
    text.require("model_type", "ministral3", "mistral")
    return multimodal.text_model(
        config.with_defaults(tie_word_embeddings=True),
        describe if text.get("model_type") == "ministral3" else mistral.describe,
        towers=("vision_tower", "multi_modal_projector"),
    )
