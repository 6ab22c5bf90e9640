"""Qwen's towers: any size, RoPE on two axes, and three axes of positions in the decoder."""

import math
from dataclasses import replace

from pelton_engine.core.vision.image import CHANNELS, ImageRules
from pelton_engine.model.config.rope import rope_section
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.spec import EncoderNames, EncoderSpec, read_activation
from pelton_engine.model.families.multimodal import text_config
from pelton_engine.model.families.towers.common import axial_rope, image_token, under_any_root
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import (
    ACROSS,
    DOWN,
    Convolve,
    GridPositions,
    Merge,
    Normalize,
    Project,
    Step,
    TowerSpec,
    Windows,
)

_MOST_TOKENS = 16_384  # of an image, as the published processors have it
_EPS = 1e-6
_NAMES = EncoderNames(
    "visual.blocks.{}",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
    up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
)
_GATED_NAMES = replace(_NAMES, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


def describe_2_5(config: Settings, model: ModelSpec) -> TowerSpec:
    """RMS norms, gated MLPs, and windows in most layers."""
    vision = config.section("vision_config")
    vision = vision.with_defaults(depth=32, hidden_size=3584, intermediate_size=3420, patch_size=14)
    vision = vision.with_defaults(fullatt_block_indexes=[7, 15, 23, 31])
    activation = read_activation(vision, "hidden_act", "silu", gated=True)
    encoder = replace(_encoder(vision, activation), names=_GATED_NAMES, rms_norms=True)
    tower = _describe(vision, encoder, image_token(config, model, 151_655), bias=False)
    norm = Normalize("visual.merger.ln_q", encoder.hidden_size, _EPS, rms=True)
    mlp = _mlp(("visual.merger.mlp.0", "visual.merger.mlp.2"), encoder, tower, model)
    blocks = max(1, vision.count("window_size", 112) // tower.rules.cell)
    sections = enumerate(_sections(config, [16, 24, 24]))
    return replace(
        tower,
        projector=(norm, Merge.JOIN, *mlp),
        windows=Windows(blocks, tuple(vision.indices("fullatt_block_indexes"))),
        rope_axes=tuple(axis for axis, pairs in sections for _ in range(pairs)),
    )


def describe_3(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config").with_defaults(deepstack_visual_indexes=[8, 16, 24])
    layers = vision.indices("deepstack_visual_indexes")
    return _describe_3(config, model, layers, image_token(config, model, 151_655), [24, 20, 20])


def describe_3_5(config: Settings, model: ModelSpec) -> TowerSpec:
    return _describe_3(config, model, [], image_token(config, model, 248_056), [11, 11, 10])


def _describe_3(
    config: Settings, model: ModelSpec, deepstack: list[int], token: int, sections: list[int]
) -> TowerSpec:
    vision = config.section("vision_config")
    vision = vision.with_defaults(depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16)
    encoder = _encoder(vision, read_activation(vision, "hidden_act", "gelu_pytorch_tanh"))
    tower, size = _describe(vision, encoder, token, bias=True), encoder.hidden_size
    fits = deepstack == sorted(set(deepstack) & set(range(encoder.layers)))
    if not fits or len(deepstack) > len(model.layers):
        raise vision.error(f"deepstack_visual_indexes {deepstack} does not fit the layers")

    def merger(root: str, norms_blocks: bool) -> tuple[Step, ...]:
        norm = Normalize(f"{root}.norm", size * tower.block**2 if norms_blocks else size, _EPS)
        mlp = _mlp((f"{root}.linear_fc1", f"{root}.linear_fc2"), encoder, tower, model)
        return (Merge.JOIN, norm, *mlp) if norms_blocks else (norm, Merge.JOIN, *mlp)

    side = math.isqrt(vision.count("num_position_embeddings", 2304))
    sections = _sections(config, sections)
    pairs = range(model.attention.head_size // 2)
    return replace(
        tower,
        stem=(*tower.stem, GridPositions("visual.pos_embed", side, size)),
        projector=merger("visual.merger", norms_blocks=False),
        deepstack=tuple(
            (layer, merger(f"visual.deepstack_merger_list.{index}", norms_blocks=True))
            for index, layer in enumerate(deepstack)
        ),
        rope_axes=tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs),
    )


def _encoder(vision: Settings, activation: str) -> EncoderSpec:
    size, heads = vision.count("hidden_size"), vision.count("num_heads", 16)
    layers, width = vision.count("depth"), vision.count("intermediate_size")
    sizes = (size, layers, heads, size // heads, width)
    return EncoderSpec(*sizes, _EPS, _NAMES, activation, rope_span=size // heads)


def _describe(vision: Settings, encoder: EncoderSpec, token: int, bias: bool) -> TowerSpec:
    """With no projector yet."""
    vision.require("in_channels", CHANNELS)
    patch, frames = vision.count("patch_size"), vision.count("temporal_patch_size", 2)
    cell = patch * vision.count("spatial_merge_size", 2)
    return TowerSpec(
        ImageRules(token, cell, range(cell, cell * _MOST_TOKENS + 1, cell), _MOST_TOKENS),
        patch,
        stem=(Convolve("visual.patch_embed.proj", encoder.hidden_size, patch, bias, frames),),
        encoder=encoder,
        projector=(),
        names=under_any_root("visual"),
        rope=axial_rope(vision, encoder.head_size, 10_000.0, (DOWN, ACROSS)),
    )


def _mlp(
    modules: tuple[str, str], encoder: EncoderSpec, tower: TowerSpec, model: ModelSpec
) -> tuple[Project, Project]:
    width = encoder.hidden_size * tower.block**2
    up = Project(modules[0], width, width, activation="gelu")
    return up, Project(modules[1], model.hidden_size, width)


def _sections(config: Settings, default: list[int]) -> list[int]:
    """How many of RoPE's pairs each axis has."""
    rope = rope_section(text_config(config))
    sections = rope.indices("mrope_section") or default
    if len(sections) != len(default):
        raise rope.error(f"mrope_section is {sections}, but must have {len(default)} numbers")
    return sections
