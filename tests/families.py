"""The table that the shared tests run over: a small random checkpoint for each kind of model.

Each setting is large enough that getting it wrong shows.
"""

from typing import NamedTuple

from tests.checkpoints import TINY, save_checkpoint


class Family(NamedTuple):
    model_type: str
    config: dict  # over TINY, in the names of config.json


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 50_000.0, **settings}}


def heads(query, kv, size, hidden=None):
    sizes = {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size}
    return sizes | {"hidden_size": hidden or query * size}


def experts(chosen, count):
    return {"num_experts_per_tok": chosen, "num_local_experts": count}


def longrope(pairs):
    short, long = ([1 + step * i for i in range(pairs)] for step in (0.02, 0.5))
    return {"short_factor": short, "long_factor": long}


ORIGINAL = {"original_max_position_embeddings": 64}
GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.3,
    "logits_scaling": 0.6,
    "rms_norm_eps": 0.05,
}
MINISTRAL = rope(
    "yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, **ORIGINAL
)
GRANITE4 = (
    GRANITE
    | heads(4, 2, 64)
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    | {"shared_intermediate_size": 192}
)
VISION = {"hidden_size": 32, "intermediate_size": 32}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = TINY | {"sliding_window": 37, "tie_word_embeddings": True, "rms_norm_eps": 0.05}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24}
GEMMA4 = GEMMA | {
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 128,
    "pad_token_id": 0,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
KEYS_AS_VALUES = heads(4, 4, 64, 128) | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
LINEAR = "linear_attention"
QWEN3_5 = (
    TINY
    | rope("default", partial_rotary_factor=0.25, mrope_section=[4, 2, 2], mrope_interleaved=True)
    | {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
)
GATED_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 5}
GATED_EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
GRANITE4_H = (
    GRANITE4
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    | {"mamba_n_heads": 16, "mamba_d_state": 128, "mamba_chunk_size": 32}
)
NEMOTRON = {"mamba_num_heads": 8, "n_groups": 2, "chunk_size": 32, "layer_norm_epsilon": 0.05}
# Under sigmoids the last expert chosen weighs as much as the first. With a few heavy ones, the
# error in bfloat16 would be that of the odd near tie, for transformers as for pelton.
NEMOTRON_EXPERTS = NEMOTRON | {"n_routed_experts": 12, "num_experts_per_tok": 8}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 160}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2}
QWEN3_VL = TINY | rope("default", mrope_section=[12, 10, 10], mrope_interleaved=True)
SMOLVLM = {
    "text_config": TINY | {"model_type": "llama"},
    "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4},
    "pad_token_id": 0,
}

FAMILIES = {
    "llama": Family("llama", heads(6, 2, 64, 192)),
    "llama with biases": Family(
        "llama", {"attention_bias": True, "mlp_bias": True, **rope("linear", factor=3.0)}
    ),
    "mistral": Family("mistral", {"intermediate_size": 300, "tie_word_embeddings": True}),
    "mistral with a window": Family("mistral", {"sliding_window": 50}),
    "mixtral": Family("mixtral", experts(2, 8)),
    "qwen2": Family("qwen2", heads(26, 2, 64, 128) | rope("yarn", factor=32.0, **ORIGINAL)),
    "qwen2 with late windows": Family(
        "qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    ),
    "qwen3": Family("qwen3", heads(14, 2, 128, 192)),
    "qwen3_moe": Family(
        "qwen3_moe", experts(8, 72) | {"moe_intermediate_size": 64, "norm_topk_prob": True}
    ),
    "qwen3_moe with dense layers": Family(
        "qwen3_moe",
        experts(2, 6)
        | {"moe_intermediate_size": 104, "norm_topk_prob": False}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "qwen3_5": Family(
        "qwen3_5",
        {
            "text_config": QWEN3_5
            | {"model_type": "qwen3_5_text", "head_dim": 256}
            | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]},
            "vision_config": QWEN_VISION,
        },
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe",
        {
            "text_config": QWEN3_5 | GATED_EXPERTS | {"model_type": "qwen3_5_moe_text"},
            "vision_config": QWEN_VISION,
        },
    ),
    "qwen3_next": Family(
        "qwen3_next",
        QWEN3_5
        | GATED_EXPERTS
        | rope("default", partial_rotary_factor=0.25)
        | {"linear_num_value_heads": 6, "norm_topk_prob": False, "attention_bias": True},
    ),
    "qwen3_vl": Family(
        "qwen3_vl",
        {
            "text_config": QWEN3_VL,
            "vision_config": VISION | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]},
        },
    ),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe",
        {
            "text_config": QWEN3_VL | experts(2, 4) | {"moe_intermediate_size": 192},
            "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        },
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl",
        {
            "text_config": TINY | heads(2, 2, 64) | rope("default", mrope_section=[8, 12, 12]),
            "vision_config": QWEN_VISION,
        },
    ),
    "idefics3": Family("idefics3", SMOLVLM),
    "smolvlm": Family("smolvlm", SMOLVLM),
    "gemma3": Family(
        "gemma3",
        {
            "text_config": GEMMA3
            | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
        },
    ),
    "gemma4 with layer inputs and shared KV": Family(
        "gemma4",
        {
            "text_config": GEMMA4
            | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 512},
            "vision_config": VISION | {"num_hidden_layers": 1, "position_embedding_size": 8},
        },
    ),
    "gemma4 with experts": Family(
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 72},
    ),
    "gemma4_unified": Family(
        "gemma4_unified",
        {
            "text_config": GEMMA4
            | KEYS_AS_VALUES
            | {"model_type": "gemma4_unified_text", "head_dim": 256, "global_head_dim": 512}
        },
    ),
    "gpt_oss": Family(
        "gpt_oss",
        experts(4, 8)
        | {"sliding_window": 20, "intermediate_size": 96, "swiglu_limit": 1.5}
        | rope("yarn", factor=32.0, truncate=False, **ORIGINAL),
    ),
    "granite": Family("granite", GRANITE | heads(4, 2, 64)),
    "granite_moe": Family("granitemoe", GRANITE | heads(4, 2, 64) | experts(3, 10)),
    "granite4": Family("granitemoehybrid", GRANITE4 | experts(0, 0)),
    "granite4 with experts": Family("granitemoehybrid", GRANITE4 | experts(2, 5)),
    "granite4 with mamba": Family(
        "granitemoehybrid", GRANITE4_H | experts(2, 5) | {"mamba_proj_bias": True}
    ),
    "nemotron_h": Family(
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4, "mlp_bias": True}
        | {"mamba_head_dim": 80, "ssm_state_size": 256, "use_conv_bias": False},
    ),
    "nemotron_h with experts": Family(
        "nemotron_h",
        NEMOTRON_EXPERTS
        | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4}
        | {"n_groups": 4, "routed_scaling_factor": 0.8},
    ),
    "nemotron_h with latent experts": Family(
        "nemotron_h",
        NEMOTRON_EXPERTS
        | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3}
        | {"moe_latent_size": 64, "norm_topk_prob": False, "routed_scaling_factor": 0.2},
    ),
    "smollm3": Family("smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "phi3": Family(
        "phi3",
        heads(4, 4, 96)
        | {"original_max_position_embeddings": 8}
        | rope("longrope", **longrope(48)),
    ),
    "phi4": Family("phi3", heads(2, 2, 128) | rope("default", partial_rotary_factor=0.75)),
    "ministral3": Family(
        "mistral3",
        {
            "text_config": TINY | MINISTRAL | {"model_type": "ministral3"},
            "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
        },
    ),
}


def save_family(folder, name, **changes):
    model_type, config = FAMILIES[name]
    return save_checkpoint(folder, model_type, **config | changes)
