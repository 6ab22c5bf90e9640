"""Llama, from which the other families differ."""

from pelton_engine.model.config.rope import read_context, read_rope, rope_section
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import Attention, Layer, Mlp, ModelSpec


def describe(config: Settings, *, turned_share: float = 1) -> ModelSpec:
    """`turned_share` is the part of a head that RoPE turns."""
    config.require("hidden_act", "silu", "swish")
    config.require("rope_interleaved", False)
    config.require("is_causal", True)
    if (rope := rope_section(config)).get("rope_type") != "proportional":  # which reads it itself
        rope.require("partial_rotary_factor", turned_share)
    hidden_size, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise config.error(
            f"num_attention_heads {query_heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    head_size = config.count("head_dim", hidden_size // query_heads)
    attention = Attention(
        query_heads,
        kv_heads,
        head_size,
        read_rope(config, int(head_size * turned_share)),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )
    mlp = Mlp(config.count("intermediate_size"), config.flag("mlp_bias"))
    return ModelSpec(
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size"),
        positions=read_context(config),
        layers=(Layer(attention, mlp),) * config.count("num_hidden_layers"),
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )
