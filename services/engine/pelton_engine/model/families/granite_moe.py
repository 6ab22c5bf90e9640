"""Granite MoE: Granite 3, with experts in every layer."""

from dataclasses import replace

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import granite
from pelton_engine.model.names import MoeNames
from pelton_engine.model.spec import Mlp, ModelSpec

_NAMES = MoeNames(
    router="block_sparse_moe.router.layer",
    gate_up="block_sparse_moe.input_linear.weight",
    down="block_sparse_moe.output_linear.weight",
    expert="block_sparse_moe.experts.{}",
)
_RESPELT = (
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
)


def describe(config: Settings, shared: Mlp | None = None) -> ModelSpec:
    moe = replace(read_moe(config, "intermediate_size", renormalizes=True), shared=shared)
    spec = granite.describe(config).with_feed_forward(moe)
    return spec.with_names(moe=_NAMES, respelt=_RESPELT)
