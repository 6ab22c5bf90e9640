"""Gemma 4: Gemma 3, with plain norms, a norm on values, and wider heads in its full layers.

The small sizes give each layer an embedding of its own, and their late layers share earlier KV.
The large ones take a full layer's values from its keys, and one has experts beside its MLP.
"""

from dataclasses import replace

from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import FULL, SLIDING, layer_types
from pelton_engine.model.families import gemma3, multimodal
from pelton_engine.model.names import MoeNames
from pelton_engine.model.spec import Gelu, Mlp, ModelSpec

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_MOE = MoeNames("router.proj", "experts.gate_up_proj", "experts.down_proj", "experts.{}")
_RESPELT = (  # as early releases, and the tools that quantize them, name the experts
    (".moe.experts.", ".experts."),
    (".moe.per_expert_scale", ".router.per_expert_scale"),
    (".moe.", ".experts."),
)
_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(**gemma3.DEFAULTS, vocab_size=262_144, num_hidden_layers=30)
    config = config.with_defaults(sliding_window=512, hidden_size_per_layer_input=256)
    config.require("use_bidirectional_attention", "vision")  # text is causal then
    kinds = [*layer_types(config, lambda index: (index + 1) % 6 > 0)[:-1], FULL]
    owners = _kv_owners(config, kinds)
    each = [_layer_settings(config, index, kinds, owners) for index in range(len(kinds))]
    spec = gemma3.describe_kinds(config, kinds, each)
    if len({(a.window, a.kv_heads, a.head_size) for a in spec.attentions.values()}) > 2:
        raise config.error("per_layer_config gives layers of one type different heads")
    width = _input_width(config)
    spec = spec.with_layers(
        replace(layer, ple_width=width, scales_stream=True).with_mixer(
            scale=1.0,
            value_norm=True,
            keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
            kv_of=owners.get(index),
        )
        for index, (layer, kind) in enumerate(zip(spec.layers, kinds, strict=True))
    )
    # The published checkpoints keep the k and v of layers that share another's.
    unused = (f"model.layers.{index}.self_attn.{part}_" for index in owners for part in "kv")
    # Only in windowed layers do an image's tokens see each other.
    spec = replace(spec, keeps_windows=config.get("use_bidirectional_attention") == "vision")
    spec = spec.with_names(moe=_MOE, unused=tuple(unused), respelt=_RESPELT)
    return _with_experts(spec, config) if config.flag("enable_moe_block") else spec


def describe_multimodal(config: Settings) -> ModelSpec:
    return multimodal.text_model(config.with_defaults(tie_word_embeddings=True), describe, _TOWERS)


def describe_unified(config: Settings) -> ModelSpec:
    """The text model of the size that has no towers, only projections for images and sound."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    config = config.with_defaults(use_bidirectional_attention="vision")
    return describe(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def describe_unified_multimodal(config: Settings) -> ModelSpec:
    config = config.with_defaults(tie_word_embeddings=True)
    return multimodal.text_model(config, describe_unified, _TOWERS)


def _kv_owners(config: Settings, kinds: list[str]) -> dict[int, int]:
    """For each layer that shares: the last one of its kind that does not."""
    key = "num_kv_shared_layers"
    first = len(kinds) - (config.count(key) if config.get(key) else 0)
    last_of = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    if set(last_of) != set(kinds):
        raise config.error(f"{key} is {config.get(key)}, which leaves some no KV to share")
    return {index: last_of[kinds[index]] for index in range(first, len(kinds))}


def _layer_settings(
    config: Settings, index: int, kinds: list[str], owners: dict[int, int]
) -> Settings:
    own = {
        "rope_scaling": config.section("rope_parameters").get(kinds[index], _ROPES[kinds[index]])
    }
    if index in owners and config.flag("use_double_wide_mlp"):
        own["intermediate_size"] = 2 * config.count("intermediate_size")
    if "per_layer_config" in config.values:  # as transformers saves it today
        listed = config.section("per_layer_config")
        for key in (key for key in listed.values if key.isdecimal() and int(key) == index):
            listed.section(key).require_only("head_dim", "num_key_value_heads")
            own |= listed.section(key).values
    elif kinds[index] == FULL:
        own["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.with_values(**own)


def _input_width(config: Settings) -> int:
    if not config.get("hidden_size_per_layer_input"):
        return 0
    key = "vocab_size_per_layer_input"
    config.with_defaults(**{key: 262_144}).require(key, config.count("vocab_size"))
    return config.count("hidden_size_per_layer_input")


def _with_experts(spec: ModelSpec, config: Settings) -> ModelSpec:
    config = config.with_values(num_experts_per_tok=config.count("top_k_experts"))
    moe = read_moe(config, "moe_intermediate_size", renormalizes=True)
    moe = replace(moe, gating=Gelu(), gains=True, own_norms=True)
    return spec.with_layers(
        replace(layer, feed_forward=replace(moe, shared=layer.feed_forward))
        for layer in spec.layers
        if isinstance(layer.feed_forward, Mlp)
    )
