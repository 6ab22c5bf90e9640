"""Qwen3.5-MoE: Qwen3.5, with experts and a shared one that each token gates."""

from dataclasses import replace

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import multimodal, qwen3_5
from pelton_engine.model.names import MlpNames
from pelton_engine.model.spec import Mlp, ModelSpec

_SHARED = MlpNames(
    ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), "mlp.shared_expert.down_proj"
)


def describe_multimodal(config: Settings) -> ModelSpec:
    return multimodal.text_model(config, describe, towers=("visual",))


def describe(config: Settings, *, renormalizes: bool = True) -> ModelSpec:
    width = config.count("shared_expert_intermediate_size", 512)
    spec = qwen3_5.describe(config.with_values(intermediate_size=width))
    moe = read_moe(config, "moe_intermediate_size", renormalizes)
    moe = replace(moe, shared=Mlp(width), shared_gate=True)
    return spec.with_feed_forward(moe).with_names(mlp=_SHARED)
