"""Gemma 4's tower: any shape, with layers like its decoder's. One size has no encoder at all."""

import math
from dataclasses import replace

from pelton_engine.core.vision.image import CHANNELS, ImageRules
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.spec import EncoderNames, EncoderSpec, Norms, read_activation
from pelton_engine.model.families.towers.common import axial_rope, image_token, under_any_root
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import (
    ACROSS,
    DOWN,
    AxisPositions,
    Merge,
    Mutual,
    Normalize,
    Project,
    Standardize,
    Step,
    TowerSpec,
)

_MOST_TOKENS = 1120  # of an image: the largest budget that its processor takes
_LAYER_NORM_EPS = 1e-5
_NAMES = EncoderNames(
    "vision_tower.encoder.layers.{}",
    attention_norm="input_layernorm",
    output="self_attn.o_proj",
    mlp_norm="pre_feedforward_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    weight_name="linear.weight",
)


def describe(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config")
    encoder, patch = _encoder(vision), vision.count("patch_size", 16)
    size, count = encoder.hidden_size, vision.count("position_embedding_size", 10_240)
    root, learnt = (
        "vision_tower.patch_embedder",
        ("vision_tower.std_bias", "vision_tower.std_scale"),
    )
    return TowerSpec(
        _rules(config, model, count * patch),
        patch,
        stem=(
            Project(f"{root}.input_proj", size, CHANNELS * patch**2, bias=False),
            AxisPositions(f"{root}.position_embedding_table", count, size, axis_first=True),
        ),
        encoder=encoder,
        projector=(
            Merge.MEAN,
            Standardize(math.sqrt(size), size, learnt if vision.flag("standardize") else None),
            *_embedder(vision, model, size),
        ),
        names=under_any_root("vision_tower", "embed_vision"),
        centers_pixels=True,
        rope=axial_rope(vision, encoder.head_size, 100.0, (ACROSS, DOWN)),
        mutual=Mutual.IN_WINDOWS if model.keeps_windows else None,
        blank_token=int(config.section("text_config").number("pad_token_id", 0)),
    )


def describe_unified(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config")
    size, count = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    root, patch = "embed_vision", _cell(vision)
    values = CHANNELS * patch**2
    names = under_any_root("vision_embedder", root)
    spellings = (("vision_embedder.", f"{root}."), ("multimodal_embedder.", ""))
    return TowerSpec(
        _rules(config, model, count * patch),
        patch,
        stem=(
            Normalize(f"{root}.patch_ln1", values, _LAYER_NORM_EPS),
            Project(f"{root}.patch_dense", size, values),
            Normalize(f"{root}.patch_ln2", size, _LAYER_NORM_EPS),
            AxisPositions(f"{root}.pos_embedding", count, size, axis_first=False),
            Normalize(f"{root}.pos_norm", size, _LAYER_NORM_EPS),
        ),
        encoder=None,
        projector=_embedder(vision, model, size),
        names=replace(names, respelt=names.respelt + spellings),
        mutual=Mutual.IN_WINDOWS if model.keeps_windows else None,
    )


def _encoder(vision: Settings) -> EncoderSpec:
    heads, head_size = vision.count("num_attention_heads", 12), vision.count("head_dim", 64)
    vision.with_defaults(num_key_value_heads=12).require("num_key_value_heads", heads)
    return EncoderSpec(
        hidden_size=vision.count("hidden_size", 768),
        layers=vision.count("num_hidden_layers", 16),
        heads=heads,
        head_size=head_size,
        mlp_width=vision.count("intermediate_size", 3072),
        norm_eps=vision.positive("rms_norm_eps", 1e-6),
        names=_NAMES,
        activation=read_activation(vision, "hidden_activation", "gelu_pytorch_tanh", gated=True),
        norms=Norms.AROUND,
        rms_norms=True,
        attention_bias=False,
        mlp_bias=False,
        rope_span=head_size // 2,
        head_norms=True,
        scale=1.0,
        clips=vision.flag("use_clipped_linears"),
    )


def _embedder(vision: Settings, model: ModelSpec, size: int) -> tuple[Step, ...]:
    return (
        Normalize(None, size, vision.positive("rms_norm_eps", 1e-6), rms=True),
        Project("embed_vision.embedding_projection", model.hidden_size, size, bias=False),
    )


def _rules(config: Settings, model: ModelSpec, longest_side: int) -> ImageRules:
    cell = _cell(config.section("vision_config"))
    sides = range(cell, max(cell, longest_side) + 1, cell)
    return ImageRules(image_token(config, model, 258_880), cell, sides, _MOST_TOKENS)


def _cell(vision: Settings) -> int:
    return vision.count("patch_size", 16) * vision.count("pooling_kernel_size", 3)
