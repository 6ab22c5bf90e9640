"""Mixtral: Mistral, with experts in every layer."""

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import mistral
from pelton_engine.model.names import MoeNames
from pelton_engine.model.spec import ModelSpec

_NAMES = MoeNames(
    router="block_sparse_moe.gate",
    gate_up="block_sparse_moe.experts.gate_up_proj",
    down="block_sparse_moe.experts.down_proj",
    expert="block_sparse_moe.experts.{}",
    apart=("w1", "w3", "w2"),
)
_RESPELT = (  # as transformers 5 names the module, and as AutoRound names each expert's matrices
    (".mlp.", ".block_sparse_moe."),
    (".gate_proj.", ".w1."),
    (".up_proj.", ".w3."),
    (".down_proj.", ".w2."),
)


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, sliding_window=None)
    moe = read_moe(config, "intermediate_size", renormalizes=True)
    spec = mistral.describe(config).with_feed_forward(moe)
    return spec.with_names(moe=_NAMES, respelt=_RESPELT)
