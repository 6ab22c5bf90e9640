"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is one part, and nothing has RoPE."""

from dataclasses import replace

from pelton_engine.model.config import recurrent
from pelton_engine.model.config.moe import read_moe
from pelton_engine.model.config.recurrent import ATTENDING, RECURRENT
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.names import MlpNames, MoeNames, Names
from pelton_engine.model.spec import (
    Attention,
    Layer,
    Mamba2,
    Mlp,
    ModelSpec,
    Moe,
    MtpHead,
    SquaredRelu,
)

_LETTERS = {"M": RECURRENT, "*": ATTENDING, "-": "mlp", "E": "moe"}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
}
_NAMES = Names(
    embedding="backbone.embeddings",
    layer="backbone.layers.{}",
    final_norm="backbone.norm_f",
    mixer_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    output="mixer.o_proj",
    mamba="mixer",
    feed_forward_norm="norm",
    mlp=MlpNames(("mixer.up_proj",), "mixer.down_proj"),
    moe=MoeNames(
        router="mixer.gate",
        gate_up="mixer.experts.up_proj",
        down="mixer.experts.down_proj",
        expert="mixer.experts.{}",
        shared=MlpNames(("mixer.shared_experts.up_proj",), "mixer.shared_experts.down_proj"),
        latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
    ),
    unused=("mtp.",),
    respelt=(("model.", "backbone."),),
)


def describe(config: Settings) -> ModelSpec:
    config.require("mlp_hidden_act", "relu2")
    older = {new: config.get(old) for old, new in _OLDER_KEYS.items() if old in config.values}
    config = config.with_values(**older)
    types = _layer_types(config)
    recurrent.require_attention(config, types)
    layers = {kind: _read_layer(config, kind) for kind in dict.fromkeys(types)}
    return ModelSpec(
        hidden_size=config.count("hidden_size"),
        vocab_size=config.count("vocab_size"),
        positions=config.count("max_position_embeddings"),
        layers=tuple(layers[kind] for kind in types),
        norm_eps=config.positive("layer_norm_epsilon", 1e-5),
        tied_embeddings=config.flag("tie_word_embeddings"),
        names=_NAMES,
        mtp=_read_mtp(config, types),
    )


def _read_mtp(config: Settings, types: list[str]) -> MtpHead | None:
    """Every published head is a layer of attention and one of experts."""
    if not config.get("num_nextn_predict_layers") or "moe" not in types:
        return None
    return MtpHead(
        (types.index(ATTENDING), types.index("moe")),
        embedding_norm="mtp.layers.0.enorm",
        hidden_norm="mtp.layers.0.hnorm",
        fc="mtp.layers.0.eh_proj",
        final_norm="mtp.layers.1.final_layernorm",
    )


def _layer_types(config: Settings) -> list[str]:
    """transformers saves a list, and published configs have a letter for each layer."""
    if isinstance(listed := config.get("layers_block_type"), list):
        return recurrent.read_layer_types(config, "layers_block_type", len(listed), "mlp", "moe")
    pattern = config.get("hybrid_override_pattern")
    if not isinstance(pattern, str) or not _LETTERS.keys() >= set(pattern):
        raise config.error(
            f"hybrid_override_pattern is {pattern!r}, but must be made of {' '.join(_LETTERS)}"
        )
    return [_LETTERS[letter] for letter in pattern]


def _read_layer(config: Settings, kind: str) -> Layer:
    if kind == RECURRENT:
        return Layer(_read_mamba(config), None)
    if kind == ATTENDING:
        return Layer(_read_attention(config), None)
    return Layer(
        None, _read_mlp(config, "intermediate_size") if kind == "mlp" else _read_moe(config)
    )


def _read_mamba(config: Settings) -> Mamba2:
    config.require("mamba_hidden_act", "silu", "swish")
    recurrent.require_unbounded_steps(config)
    config = config.with_defaults(mamba_num_heads=128, n_groups=8)
    heads, groups = recurrent.read_heads(config, "mamba_num_heads", "n_groups")
    return Mamba2(
        heads,
        config.count("mamba_head_dim", 64),
        groups,
        config.count("ssm_state_size", 128),
        recurrent.read_taps(config, "conv_kernel"),
        filter_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
    )


def _read_attention(config: Settings) -> Attention:
    config.require("attention_bias", False)
    if config.is_null("num_key_value_heads"):
        config = config.with_values(num_key_value_heads=config.count("num_attention_heads"))
    config = config.with_defaults(num_key_value_heads=8)
    heads = recurrent.read_heads(config, "num_attention_heads", "num_key_value_heads")
    size = config.count("head_dim", config.count("attention_head_dim", 128))
    return Attention(*heads, size, rope=None)


def _read_mlp(config: Settings, width_key: str) -> Mlp:
    return Mlp(config.count(width_key), config.flag("mlp_bias"), SquaredRelu())


def _read_moe(config: Settings) -> Moe:
    config.require("n_group", 1)
    latent_size = None
    if config.get("moe_latent_size") is not None:
        config.require("mlp_bias", False)
        latent_size = config.count("moe_latent_size")
    renormalizes = config.flag("norm_topk_prob", True)
    return replace(
        read_moe(config, "moe_intermediate_size", renormalizes),
        shared=_read_mlp(config, "moe_shared_expert_intermediate_size"),
        gating=SquaredRelu(),
        sigmoid=True,
        scale=config.positive("routed_scaling_factor", 1),
        latent_size=latent_size,
    )
