"""Granite 4, where every layer is attention: Granite 3, with its MLP under another name."""

from pelton_engine.model.families import granite
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import GatedNames, ModelSpec

_SHARED = GatedNames(("shared_mlp.input_linear",), "shared_mlp.output_linear")


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(num_local_experts=8)
    config.require("num_local_experts", 0)
    for layer in config.each("layer_types", config.count("num_hidden_layers")):
        layer.require("layer_types", "attention", "full_attention")
    config.require("position_embedding_type", "rope", "nope")
    width = config.count("shared_intermediate_size", 1024)
    spec = granite.describe(config.with_values(intermediate_size=width)).with_names(gated=_SHARED)
    return spec if config.get("position_embedding_type") == "rope" else spec.with_mixers(rope=None)
