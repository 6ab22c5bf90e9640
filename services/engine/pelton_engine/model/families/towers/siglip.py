"""SigLIP: squares of one size, with learnt positions. It is the tower of Gemma 3 and SmolVLM."""

import math
from dataclasses import replace

from pelton_engine.core.vision.image import CHANNELS, ImageRules
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.spec import EncoderNames, EncoderSpec, read_activation
from pelton_engine.model.families.towers.common import image_token, under_any_root
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import (
    Convolve,
    GridPositions,
    Merge,
    Mutual,
    Normalize,
    Project,
    TowerSpec,
)


def describe_gemma3(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config")
    vision = vision.with_defaults(hidden_size=768, num_attention_heads=12, patch_size=16)
    side = vision.count("image_size", 224) // vision.count("patch_size")
    block = side // math.isqrt(config.count("mm_tokens_per_image", 256))
    tower = _describe(vision, "vision_tower", image_token(config, model, 262_144), block)
    size, eps = vision.count("hidden_size"), vision.positive("layer_norm_eps", 1e-6)
    root = "multi_modal_projector"
    matrix = f"{root}.mm_input_projection_weight"
    projector = (
        Merge.MEAN,
        Normalize(f"{root}.mm_soft_emb_norm", size, eps, rms=True, offset=1.0),
        Project(matrix, model.hidden_size, size, bias=False, inputs_first=True),
    )
    names = under_any_root("vision_tower", root, unused=("vision_tower.head.",))
    return replace(
        tower,
        projector=tower.projector + projector,
        names=replace(names, respelt=(*names.respelt, (".vision_model.", "."))),
        mutual=Mutual.EVERYWHERE,
    )


def describe_smolvlm(config: Settings, model: ModelSpec) -> TowerSpec:
    vision = config.section("vision_config")
    vision = vision.with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
    block = config.count("scale_factor", 2)
    tower = _describe(vision, "vision_model", image_token(config, model, 128_257), block)
    inputs = vision.count("hidden_size") * block**2
    project = Project("connector.modality_projection.proj", model.hidden_size, inputs, bias=False)
    return replace(
        tower,
        projector=(*tower.projector, Merge.JOIN, project),
        names=under_any_root("vision_model", "connector"),
    )


def _describe(vision: Settings, root: str, token: int, block: int) -> TowerSpec:
    """Up to its final norm."""
    vision.require("num_channels", CHANNELS)
    size, heads = vision.count("hidden_size"), vision.count("num_attention_heads")
    pixels, patch = vision.count("image_size", 224), vision.count("patch_size")
    side, eps = pixels // patch, vision.positive("layer_norm_eps", 1e-6)
    if not block or side % block:
        raise vision.error(f"{side} patches a side make no whole number of image tokens")
    return TowerSpec(
        ImageRules(token, patch * block, range(pixels, pixels + 1), (side // block) ** 2),
        patch,
        stem=(
            Convolve(f"{root}.embeddings.patch_embedding", size, patch),
            GridPositions(f"{root}.embeddings.position_embedding", side, size),
        ),
        encoder=EncoderSpec(
            hidden_size=size,
            layers=vision.count("num_hidden_layers", 12),
            heads=heads,
            head_size=size // heads,
            mlp_width=vision.count("intermediate_size", 3072),
            norm_eps=eps,
            names=EncoderNames(f"{root}.encoder.layers.{{}}"),
            activation=read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        ),
        projector=(Normalize(f"{root}.post_layernorm", size, eps),),
        names=under_any_root(root),
    )
