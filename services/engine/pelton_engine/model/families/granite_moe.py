"""Granite MoE: Granite 3, with experts in every layer."""

from dataclasses import replace

from pelton_engine.model.families import granite
from pelton_engine.model.mixture_settings import read_mixture
from pelton_engine.model.settings import Settings
from pelton_engine.model.spec import Gated, ModelSpec

_RESPELT = (
    ("block_sparse_moe.input_linear.weight", "mlp.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "mlp.experts.down_proj"),
    ("block_sparse_moe.router.layer.", "mlp.gate."),
    ("block_sparse_moe.router.", "mlp.gate."),
    ("block_sparse_moe.", "mlp."),
)


def describe(config: Settings, shared: Gated | None = None) -> ModelSpec:
    mixture = replace(read_mixture(config, "intermediate_size", renormalizes=True), shared=shared)
    return granite.describe(config).with_feed_forward(mixture).with_names(respelt=_RESPELT)
