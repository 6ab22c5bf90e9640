"""Gemma 3: Llama, with GELU, norms after each part too, and five windowed layers to one full."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import FULL, SLIDING, layer_types
from pelton_engine.model.families import llama, multimodal
from pelton_engine.model.spec import Gelu, Layer, Mlp, ModelSpec

# A multimodal checkpoint's `text_config` leaves out whatever has these values.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, num_hidden_layers=26)
    config.require("use_bidirectional_attention", False)
    period = config.count("sliding_window_pattern", 6)
    kinds = layer_types(config, lambda index: (index + 1) % period > 0)
    ropes = config.section("rope_parameters")
    scaling = config.section("rope_scaling").values  # the old spelling, for full layers alone
    of_kind = {
        FULL: config.with_defaults(rope_theta=1e6).with_values(
            rope_scaling={**ropes.section(FULL).values, **scaling}
        ),
        SLIDING: config.with_values(
            rope_theta=config.get("rope_local_base_freq"), rope_scaling=ropes.get(SLIDING)
        ),
    }
    spec = describe_kinds(config, kinds, [of_kind[kind] for kind in kinds])
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    return replace(spec.with_mixers(scale=scale), norm_offset=1.0)


def describe_multimodal(config: Settings) -> ModelSpec:
    towers = ("vision_tower", "multi_modal_projector")
    return multimodal.text_model(config.with_defaults(tie_word_embeddings=True), describe, towers)


def describe_kinds(config: Settings, kinds: Sequence[str], each: Sequence[Settings]) -> ModelSpec:
    """What Gemma 4 has too. `each` has a layer's settings, with its RoPE in `rope_scaling`."""
    config.require("hidden_activation", "gelu_pytorch_tanh")
    if config.get("attn_logit_softcapping") is not None:
        raise config.error("attn_logit_softcapping is not supported; use a model without it")
    specs = [llama.describe(e.with_values(hidden_act=None, rope_parameters=None)) for e in each]
    window, cap = config.count("sliding_window", 4096), "final_logit_softcapping"
    layers = (
        Layer(
            replace(spec.attention, head_norms=True, window=window if kind == SLIDING else None),
            Mlp(own.count("intermediate_size"), gating=Gelu()),
            post_norms=True,
        )
        for kind, own, spec in zip(kinds, each, specs, strict=True)
    )
    return replace(
        specs[0].with_layers(layers).with_names(feed_forward_norm="pre_feedforward_layernorm"),
        embedding_scale=math.sqrt(specs[0].hidden_size),
        logit_cap=None if config.get(cap) is None else config.positive(cap),
    )
