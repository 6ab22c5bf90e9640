"""The text model of SmolVLM and Idefics3: Llama."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import llama, multimodal
from pelton_engine.model.spec import ModelSpec

# A published `text_config` leaves out whatever has these values.
_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def describe(config: Settings) -> ModelSpec:
    config.section("text_config").require("model_type", "llama")
    spec = multimodal.text_model(config, _describe_text, towers=("vision_model", "connector"))
    return spec.with_names(respelt=(("model.text_model.", "model."),))


def _describe_text(config: Settings) -> ModelSpec:
    return llama.describe(config.with_defaults(**_DEFAULTS))
