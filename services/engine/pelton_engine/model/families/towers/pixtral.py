"""Pixtral, the tower of Mistral Small 3 and Ministral 3: any size, with breaks between rows."""

from pelton_engine.core.vision.image import CHANNELS, ImageRules
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.spec import EncoderNames, EncoderSpec, read_activation
from pelton_engine.model.families.towers.common import image_token, patch_theta, under_any_root
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import (
    ACROSS,
    DOWN,
    Convolve,
    Merge,
    Normalize,
    PatchRope,
    Project,
    Step,
    TowerSpec,
)

_EPS = 1e-5
_NAMES = EncoderNames(
    "vision_tower.transformer.layers.{}",
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
    mlp_norm="ffn_norm",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
)


def describe(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config")
    vision.require("model_type", "pixtral")
    vision.require("num_channels", CHANNELS)
    config.require("vision_feature_layer", -1)
    encoder = _encoder(vision)
    size, pairs = encoder.hidden_size, encoder.head_size // 2
    patch, block = vision.count("patch_size", 16), config.count("spatial_merge_size", 2)
    cell = patch * block
    side = -(-vision.count("image_size", 1024) // cell)
    sides = range(cell, cell * side + 1, cell)
    # The axes take the speeds of a whole head in turn.
    speeds = ((axis, pair / pairs) for axis in (DOWN, ACROSS) for pair in range(axis, pairs, 2))
    return TowerSpec(
        ImageRules(image_token(config, model, 10), cell, sides, side**2, has_breaks=True),
        patch,
        stem=(
            Convolve("vision_tower.patch_conv", size, patch, bias=False),
            Normalize("vision_tower.ln_pre", size, _EPS, rms=True),
        ),
        encoder=encoder,
        projector=_projector(config, model, size, block),
        names=under_any_root("vision_tower", "multi_modal_projector"),
        rope=PatchRope(patch_theta(vision, encoder.head_size, 10_000.0), tuple(speeds)),
    )


def _encoder(vision: Settings) -> EncoderSpec:
    if vision.get("hidden_act", "gelu") == "gelu":  # a gate has only this form, within 0.0005 of it
        vision = vision.with_values(hidden_act="gelu_pytorch_tanh")
    size, heads = vision.count("hidden_size", 1024), vision.count("num_attention_heads", 16)
    return EncoderSpec(
        hidden_size=size,
        layers=vision.count("num_hidden_layers", 24),
        heads=heads,
        head_size=size // heads,
        mlp_width=vision.count("intermediate_size", 4096),
        norm_eps=_EPS,
        names=_NAMES,
        activation=read_activation(vision, "hidden_act", "silu", gated=True),
        rms_norms=True,
        attention_bias=False,
        mlp_bias=False,
        rope_span=size // heads,
    )


def _projector(config: Settings, model: ModelSpec, size: int, block: int) -> tuple[Step, ...]:
    root, bias = "multi_modal_projector", config.flag("multimodal_projector_bias")
    activation = read_activation(config, "projector_hidden_act", "gelu")
    return (
        Normalize(f"{root}.norm", size, model.norm_eps, rms=True),
        Merge.INTERLEAVE,
        Project(f"{root}.patch_merger.merging_layer", size, size * block**2, bias=False),
        Project(f"{root}.linear_1", model.hidden_size, size, bias, activation),
        Project(f"{root}.linear_2", model.hidden_size, model.hidden_size, bias),
    )
