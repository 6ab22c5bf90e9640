"""The table that the tests of images run over: a small random tower for each family with one."""

from typing import NamedTuple

from tests.families import FAMILIES, save_family

IMAGE_TOKEN = 1


class Tower(NamedTuple):
    family: str
    vision: dict  # its vision_config
    config: dict  # over the family's
    sizes: tuple  # of two images, as height and width


LAYERS = {"hidden_size": 128, "intermediate_size": 200, "patch_size": 4}
HEADS = LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = LAYERS | {"depth": 3, "num_heads": 2, "out_hidden_size": 128}
QWEN3 = QWEN | {"num_position_embeddings": 49}
GEMMA4 = HEADS | {"num_key_value_heads": 2, "position_embedding_size": 40, "rms_norm_eps": 0.05}
ANY_SIZE = ((56, 40), (24, 88))
IN_CELLS_OF_12 = ((84, 72), (24, 60))


def with_text(family, **changes):
    return {"text_config": FAMILIES[family].config["text_config"] | changes}


TOWERS = {
    "qwen3_5": Tower("qwen3_5", QWEN3, {}, ANY_SIZE),
    "qwen3_5_moe": Tower("qwen3_5_moe", QWEN3, {}, ANY_SIZE),
    "qwen3_vl": Tower("qwen3_vl", QWEN3 | {"deepstack_visual_indexes": [0, 1]}, {}, ANY_SIZE),
    "qwen3_vl_moe": Tower("qwen3_vl_moe", QWEN3 | {"deepstack_visual_indexes": [2]}, {}, ANY_SIZE),
    "qwen2_5_vl": Tower(
        "qwen2_5_vl",
        QWEN
        | {"hidden_size": 320, "num_heads": 4, "window_size": 24, "fullatt_block_indexes": [1]},
        {},
        ANY_SIZE,
    ),
    "gemma3": Tower(
        "gemma3", HEADS | {"image_size": 56}, {"mm_tokens_per_image": 49}, ((56, 56),) * 2
    ),
    "gemma4 with clipped matrices": Tower(
        "gemma4 with layer inputs and shared KV",
        GEMMA4 | {"use_clipped_linears": True},
        {},
        IN_CELLS_OF_12,
    ),
    "gemma4 whose images see themselves": Tower(
        "gemma4 with layer inputs and shared KV",
        GEMMA4
        | {"standardize": True, "head_dim": 72, "num_attention_heads": 8, "num_key_value_heads": 8},
        with_text("gemma4 with layer inputs and shared KV", use_bidirectional_attention="vision"),
        IN_CELLS_OF_12,
    ),
    "gemma4_unified": Tower(
        "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 20},
        {},
        IN_CELLS_OF_12,
    ),
    "ministral3": Tower(
        "ministral3", HEADS | {"hidden_act": "silu", "image_size": 96}, {}, ANY_SIZE
    ),
    "idefics3": Tower("idefics3", HEADS | {"image_size": 64}, {"scale_factor": 4}, ((64, 64),) * 2),
    "smolvlm": Tower("smolvlm", HEADS | {"image_size": 62}, {"scale_factor": 3}, ((62, 62),) * 2),
}


def save_tower(folder, name):
    family, vision, config, _ = TOWERS[name]
    key = "image_token_index" if family in ("gemma3", "ministral3") else "image_token_id"
    return save_family(folder, family, vision_config=vision, **config, **{key: IMAGE_TOKEN})
