"""The drafters that are measured, each as its config.json, by the shape that it drafts for."""

_LAYERS = {"head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 131_072}
_DFLASH_8B = _LAYERS | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": 128_256,
    "num_hidden_layers": 5,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_key_value_heads": 8,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 128_002, "target_layer_ids": [1, 8, 15, 22, 29]},
}
_EAGLE3_30B = _LAYERS | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "vocab_size": 151_936,
    "draft_vocab_size": 32_000,
    "num_hidden_layers": 1,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
}
DRAFTERS = {"8B": _DFLASH_8B, "30B-A3B": _EAGLE3_30B}
