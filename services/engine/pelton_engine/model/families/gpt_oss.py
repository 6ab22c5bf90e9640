"""gpt-oss: Llama, with sinks, a window in every other layer, and experts that clamp."""

from dataclasses import replace

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.names import MoeNames
from pelton_engine.model.spec import ModelSpec, Swish

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        head_dim=64,
        attention_bias=True,
        rms_norm_eps=1e-5,
        sliding_window=128,
        rope_theta=150_000.0,
        rope_parameters=_YARN,
    )
    slope, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
    moe = read_moe(config, "intermediate_size", renormalizes=True)
    spec = with_windows(llama.describe(config), config, lambda index: index % 2 == 0)
    return (
        spec.with_mixers(sinks=True)
        .with_feed_forward(replace(moe, bias=True, gating=Swish(slope, limit, up_shift=1.0)))
        .with_names(moe=MoeNames(router="mlp.router", inputs_first=True))
    )
