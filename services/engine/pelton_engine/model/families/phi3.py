"""Phi-3 and Phi-4: Llama, with fused stored projections, and RoPE on part of a head."""

from pelton_engine.model.config.rope import rope_section
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.config.window import with_windows
from pelton_engine.model.families import llama
from pelton_engine.model.names import MlpNames
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, sliding_window=None, original_max_position_embeddings=4096
    )
    rope = rope_section(config)
    if rope.get("rope_type") in ("su", "yarn"):  # this family's earlier names for it
        config = config.with_values(rope_scaling=rope.with_values(rope_type="longrope").values)
    share = rope.positive("partial_rotary_factor", 1)
    if share > 1:
        raise config.error(f"partial_rotary_factor is {share:g}, but must be at most 1")
    return with_windows(llama.describe(config, turned_share=share), config).with_names(
        qkv=("self_attn.qkv_proj",), mlp=MlpNames(("mlp.gate_up_proj",), "mlp.down_proj")
    )
