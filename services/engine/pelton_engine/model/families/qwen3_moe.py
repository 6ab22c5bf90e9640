"""Qwen3-MoE: Qwen3, with experts in all or some of its layers."""

from dataclasses import replace

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    spec = llama.describe(config).with_mixers(head_norms=True)
    if config.flag("use_sliding_window"):
        spec = with_windows(spec, config)
    moe = read_moe(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    step, dense = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return spec.with_layers(
        layer if index in dense or (index + 1) % step else replace(layer, feed_forward=moe)
        for index, layer in enumerate(spec.layers)
    )
