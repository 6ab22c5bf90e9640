"""Every published size of Gemma and gpt-oss, against the model that transformers builds for it."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers

from pelton_common.errors import CheckpointError
from pelton_engine.model.config.generation import read_generation_config
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import describe
from pelton_engine.model.layers.rope import frequencies
from pelton_engine.model.loading.parameters import list_parameters, stored_shapes
from tests.families import FULL, SLIDING


def sizes(layers, hidden, width, queries=None, keys=None, **more):
    given = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    heads = {"num_attention_heads": queries, "num_key_value_heads": keys}
    return given | (heads if queries else {}) | more


def gemma3(*counts, **more):
    """As published: in the old spelling of RoPE, and with no key that has its default."""
    text = sizes(*counts, sliding_window=1024, **more)
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return {"model_type": "gemma3", "text_config": text}


def small_gemma3(*counts):
    more = {"vocab_size": 262_144, "sliding_window": 512, "max_position_embeddings": 32_768}
    thetas = {"rope_theta": 1_000_000, "rope_local_base_freq": 10_000, "rope_scaling": None}
    return {"model_type": "gemma3_text"} | sizes(*counts, 4, 1, **more, **thetas)


def gemma4(layers, *counts, period=6, model_type="gemma4", **more):
    kinds = ([SLIDING] * (period - 1) + [FULL]) * (layers // period)
    text = sizes(layers, *counts, layer_types=kinds, final_logit_softcapping=30.0, **more)
    return {"model_type": model_type, "text_config": text}


def gpt_oss(layers, experts):
    yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
    yarn |= {"truncate": False, "original_max_position_embeddings": 4096}
    more = {"vocab_size": 201_088, "max_position_embeddings": 131_072, "rope_theta": 150_000}
    more |= {"num_local_experts": experts, "num_experts_per_tok": 4, "rope_scaling": yarn}
    return {"model_type": "gpt_oss"} | sizes(layers, 2880, 2880, 64, 8, **more)


LARGE = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
LARGE |= {"use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
PUBLISHED = {
    "gemma-3-270m": small_gemma3(18, 640, 2048),
    "gemma-3-1b": small_gemma3(26, 1152, 6912),
    "gemma-3-4b": gemma3(34, 2560, 10240),
    "gemma-3-12b": gemma3(48, 3840, 15360, 16, 8),
    "gemma-3-27b": gemma3(62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168),
    "gemma-4-E2B": gemma4(
        35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "gemma-4-E4B": gemma4(42, 2560, 10240, 8, 2, num_kv_shared_layers=18),
    "gemma-4-12B": gemma4(
        48, 3840, 15360, 16, 8, model_type="gemma4_unified", num_global_key_value_heads=1, **LARGE
    ),
    "gemma-4-26B-A4B": gemma4(
        30,
        2816,
        2112,
        16,
        8,
        num_global_key_value_heads=2,
        moe_intermediate_size=704,
        **LARGE | EXPERTS,
    ),
    "gemma-4-31B": gemma4(60, 5376, 21504, 32, 16, num_global_key_value_heads=4, **LARGE),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
}


def spec_of(config):
    return describe(Settings(Path("config.json"), config))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_the_tensors_windows_scales_and_rope_of_transformers(name):
    spec = spec_of(PUBLISHED[name])
    settings = transformers.AutoConfig.for_model(**deepcopy(PUBLISHED[name]))
    assert spec_of(settings.to_dict()) == spec, "as it is saved today"
    text = settings.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert stored_shapes(list_parameters(spec)) == shapes
    assert spec.stored_parameters == pytest.approx(model.num_parameters(), rel=0.005)

    rotary = type(model.model.rotary_emb)(text)
    for index, ours in spec.attentions.items():
        theirs = model.model.layers[index].self_attn
        assert ours.window == theirs.sliding_window
        assert (ours.scale or ours.head_size**-0.5) == pytest.approx(theirs.scaling)
        speeds = getattr(rotary, f"{text.layer_types[index]}_inv_freq", None)
        speeds = rotary.inv_freq if speeds is None else speeds
        torch.testing.assert_close(
            frequencies(ours.rope, spec.positions), speeds, rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("name", PUBLISHED)
def test_its_end_tokens_are_read_whatever_its_config_leaves_out(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name] | {"eos_token_id": [1, 106]}))
    assert read_generation_config(tmp_path).end_ids == {1, 106}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma-3-4b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma-3-4b", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma-3-4b", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("gemma-3-4b", {"layer_types": ["chunked_attention"] * 34}, "'chunked_attention'"),
        ("gemma-4-E4B", {"use_bidirectional_attention": "all"}, "'all' is not supported"),
        ("gemma-4-E4B", {"num_kv_shared_layers": 40}, "no KV to share"),
        ("gemma-4-E4B", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input 100"),
        ("gemma-4-E4B", {"per_layer_config": {"05": {"head_dim": 64}}}, "different heads"),
        (
            "gemma-4-E4B",
            {"per_layer_config": {"5": {"sliding_window": 9}}},
            "sliding_window is not",
        ),
    ],
)
def test_a_setting_that_would_change_the_maths_is_refused_by_name(name, changes, words):
    config = PUBLISHED[name]
    with pytest.raises(CheckpointError, match=words):
        spec_of(config | {"text_config": config["text_config"] | changes})
