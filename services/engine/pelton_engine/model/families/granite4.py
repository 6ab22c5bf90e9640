"""Granite 4, where every layer is attention: Granite 3, with experts beside its MLP or none."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import granite, granite_moe
from pelton_engine.model.spec import Mlp, MlpNames, ModelSpec

_SHARED = MlpNames(("shared_mlp.input_linear",), "shared_mlp.output_linear")


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(num_local_experts=8)
    for layer in config.each("layer_types", config.count("num_hidden_layers")):
        layer.require("layer_types", "attention", "full_attention")
    config.require("position_embedding_type", "rope", "nope")
    width = config.count("shared_intermediate_size", 1024)
    if config.number("num_local_experts", 0):
        spec = granite_moe.describe(config, shared=Mlp(width))
    else:
        spec = granite.describe(config.with_values(intermediate_size=width))
    spec = spec.with_names(mlp=_SHARED)
    return spec if config.get("position_embedding_type") == "rope" else spec.with_mixers(rope=None)
