"""Qwen3-Next: Qwen3.5-MoE, with a recurrence's projections stored key head by key head."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import qwen3_5_moe
from pelton_engine.model.names import DeltaNetNames
from pelton_engine.model.spec import ModelSpec

_BY_KEY_HEAD = DeltaNetNames(("linear_attn.in_proj_qkvz",), ("linear_attn.in_proj_ba",))


def describe(config: Settings) -> ModelSpec:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    spec = qwen3_5_moe.describe(config, renormalizes=config.flag("norm_topk_prob", True))
    return spec.with_names(deltanet=_BY_KEY_HEAD)
