"""Granite 4: Granite 3, with experts beside its MLP or none. Most layers of an H are Mamba-2."""

from dataclasses import replace

from pelton_engine.model.config import recurrent
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import granite, granite_moe
from pelton_engine.model.names import MlpNames
from pelton_engine.model.spec import Mamba2, Mlp, ModelSpec

_SHARED = MlpNames(("shared_mlp.input_linear",), "shared_mlp.output_linear")


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(num_local_experts=8)
    types = recurrent.read_layer_types(config, "layer_types", config.count("num_hidden_layers"))
    recurrent.require_attention(config, types)
    config.require("position_embedding_type", "rope", "nope")
    width = config.count("shared_intermediate_size", 1024)
    if config.number("num_local_experts", 0):
        spec = granite_moe.describe(config, shared=Mlp(width))
    else:
        spec = granite.describe(config.with_values(intermediate_size=width))
    if config.get("position_embedding_type") != "rope":
        spec = spec.with_mixers(rope=None)
    return spec.with_names(mlp=_SHARED).with_layers(
        replace(layer, mixer=_read_mamba(config)) if kind == recurrent.RECURRENT else layer
        for layer, kind in zip(spec.layers, types, strict=True)
    )


def _read_mamba(config: Settings) -> Mamba2:
    recurrent.require_unbounded_steps(config)
    config = config.with_defaults(mamba_n_heads=128, mamba_n_groups=1)
    heads, groups = recurrent.read_heads(config, "mamba_n_heads", "mamba_n_groups")
    values = config.count("mamba_expand", 2) * config.count("hidden_size")
    if values % heads:
        raise config.error(f"mamba_n_heads {heads} does not divide mamba_expand times hidden_size")
    config.require("mamba_d_head", values // heads, "auto")
    return Mamba2(
        heads,
        values // heads,
        groups,
        config.count("mamba_d_state", 256),
        recurrent.read_taps(config, "mamba_d_conv"),
        filter_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
    )
