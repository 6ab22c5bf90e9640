"""The table of drafters that the shared tests run over, each with a small random target."""

import json
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from pelton_engine.model.drafters import mtp, read_drafter
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.parameters import stored_shapes
from pelton_kernels.types import SAMPLING_ROW
from tests.checkpoints import TINY
from tests.engine.reference import edit_json, edit_weights
from tests.families import GEMMA4, KEYS_AS_VALUES, save_family

LAYERS = TINY | {"num_hidden_layers": 1, "rms_norm_eps": 1e-5, "rope_theta": 5000.0}
QWEN = LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
DFLASH = {"mask_token_id": 9, "target_layer_ids": [0, 2, 4], "block_size": 16}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 16}
DEEP = {"num_hidden_layers": 6, "hidden_size": 128, "num_attention_heads": 4}


class Row(NamedTuple):
    family: str  # of the target
    config: dict | None  # None: the target holds an MTP head
    changes: dict = DEEP  # to the target's config


def speculators(kind, layers, **settings):
    return {"speculators_model_type": kind, "transformer_layer_config": layers} | settings


def z_lab(architecture, layers, settings):
    return layers | {
        "architectures": [architecture],
        "num_target_layers": 6,
        "dflash_config": settings,
    }


def assistant(heads, **settings):
    text = GEMMA4 | heads | {"hidden_size": 64, "vocab_size_per_layer_input": 0}
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": 128,
        "text_config": text,
    } | settings


DRAFTERS = {
    "mtp": Row("qwen3_5", None, {}),
    "mtp-moe": Row("qwen3_5_moe", None, {}),
    "mtp-nemotron": Row("nemotron_h with latent experts", None, {"num_nextn_predict_layers": 1}),
    "eagle3": Row(
        "llama",
        speculators(
            "eagle3",
            LAYERS | {"model_type": "llama"},
            draft_vocab_size=200,
            norm_before_residual=True,
            eagle_aux_hidden_state_layer_ids=[2, 3, 5],
        ),
    ),
    "eagle3-deep": Row(
        "qwen3_moe",
        speculators(
            "eagle3",
            QWEN,
            draft_vocab_size=512,
            fc_norm=True,
            norm_output=True,
            embed_requires_grad=True,
            eagle_aux_hidden_state_layer_ids=[0, 3],
        ),
    ),
    "eagle3-midlayer": Row(
        "llama",
        LAYERS
        | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "draft_vocab_size": 200},
        DEEP | {"num_hidden_layers": 8},
    ),
    "dflash": Row("llama", z_lab("DFlashDraftModel", QWEN, DFLASH)),
    "dflash-windows": Row(
        "granite",
        z_lab(
            "DFlashDraftModel",
            QWEN | WINDOWED | {"sliding_window": 24},
            DFLASH
            | {
                "input_embedding_scale": 3.0,
                "output_multiplier": 2.0,
                "final_logit_softcapping": 5.0,
            },
        ),
    ),
    "dflash-hybrid": Row(
        "qwen3_next", z_lab("DFlashDraftModel", QWEN, DFLASH | {"target_layer_ids": [0]}), {}
    ),
    "dflash-speculators": Row(
        "qwen3",
        speculators(
            "dflash",
            QWEN,
            draft_vocab_size=200,
            block_size=4,
            mask_token_id=9,
            aux_hidden_state_layer_ids=[1, 3, 5],
        ),
    ),
    "dflash2": Row("qwen3", z_lab("DFlash2DraftModel", QWEN, DFLASH | DFLASH2)),
    "assistant": Row("gemma4 with experts", assistant(KEYS_AS_VALUES), {}),
    "assistant-clusters": Row(
        "gemma4 with layer inputs and shared KV",
        assistant(
            {}, use_ordered_embeddings=True, num_centroids=16, centroid_intermediate_top_k=13
        ),
        {},
    ),
    "small-model": Row(
        "llama", LAYERS | {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64}
    ),
}
FAVOURITES = {20: 9.0, 22: 9.0}  # so that a random drafter is right often, but not always


def save_pair(root, name):
    """Returns the target's folder, and what --speculate is for its drafter."""
    row, folder = DRAFTERS[name], root / "drafter"
    target = save_family(root / "target", row.family, **row.changes)
    if row.config is None:
        spec = read_spec(target)
        tensors = random_tensors(mtp.describe(spec, spec.mtp))
        edit_weights(target, lambda stored: stored.update(tensors))
        if row.family.startswith("qwen"):
            edit_json(target / "config.json", mtp_num_hidden_layers=1)
        return target, None
    return target, str(save_drafter(folder, target, row.config))


def save_drafter(folder, target, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(read_drafter(folder, read_spec(target))), folder / "model.safetensors")
    return folder


def random_tensors(drafter):
    tensors, generator = {}, torch.Generator().manual_seed(1)
    for name, shape in stored_shapes(drafter.table).items():
        noise = torch.randn(shape, generator=generator)
        if "norm" in name or "scalar" in name:
            tensors[name] = 1 - drafter.model.norm_offset + 0.25 * noise
        else:
            tensors[name] = noise * (0.7 if "base_kernel" in name else 1.3 / shape[-1] ** 0.5)
        if "q_norm" in name and drafter.model.attention.scale:  # else one key takes all the weight
            tensors[name] /= 8
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if drafter.head_rows:
        tensors["d2t"] = torch.arange(drafter.head_rows)  # the even tokens
    if "centroids" in drafter.table:
        tensors["masked_embedding.token_ordering"] = torch.randperm(512, generator=generator)
    return tensors


@contextmanager
def drafted_rows(engine):
    """Collects each draft's position, logits and token. A GPU's graph could not do that."""
    sampler, rows = engine.runner._forward.sampler, []

    def sample_drafts(logits, settings, out, sample=sampler.sample_drafts):
        sample(logits, settings, out)
        positions = settings.cpu().numpy().view(SAMPLING_ROW)["position"][:, 0].tolist()
        own = logits[:, : TINY["vocab_size"]].float().cpu().clone()
        rows.extend(zip(positions, own, out.tolist(), strict=True))

    with patch.object(sampler, "sample_drafts", sample_drafts):
        yield rows
