"""Qwen3.5: three recurrent layers to one of gated attention, and norms that scale by 1 + w."""

from dataclasses import replace

from pelton_engine.model.config import recurrent
from pelton_engine.model.config.recurrent import ATTENDING, RECURRENT
from pelton_engine.model.config.rope import rope_section, without_rope_keys
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import llama, multimodal
from pelton_engine.model.spec import GatedDeltaNet, ModelSpec, MtpHead


def describe_multimodal(config: Settings) -> ModelSpec:
    return multimodal.text_model(config, describe, towers=("visual",))


def describe(config: Settings) -> ModelSpec:
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")  # of the recurrence's norm
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config = without_rope_keys(config, "mrope_section", "mrope_interleaved")
    turned_share = rope_section(config).positive("partial_rotary_factor", 1.0)
    spec = llama.describe(config, turned_share=turned_share)
    spec = spec.with_mixers(head_norms=True, output_gate=True)
    deltanet, recurs = _read_deltanet(config), _recurrent_layers(config, len(spec.layers))
    spec = spec.with_layers(
        replace(layer, mixer=deltanet) if is_recurrent else layer
        for layer, is_recurrent in zip(spec.layers, recurs, strict=True)
    )
    # transformers saves the text model under its published names or under plain ones.
    spec = spec.with_names(respelt=(("model.language_model.", "model."),), unused=("mtp.",))
    return replace(spec, norm_offset=1.0, mtp=MtpHead((max(spec.attentions),)))


def _read_deltanet(config: Settings) -> GatedDeltaNet:
    config = config.with_defaults(linear_num_key_heads=16, linear_num_value_heads=32)
    values, keys = recurrent.read_heads(config, "linear_num_value_heads", "linear_num_key_heads")
    return GatedDeltaNet(
        key_heads=keys,
        value_heads=values,
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        taps=recurrent.read_taps(config, "linear_conv_kernel_dim"),
    )


def _recurrent_layers(config: Settings, count: int) -> list[bool]:
    if config.get("layer_types") is None:
        period = config.count("full_attention_interval", 4)
        types = [RECURRENT if (index + 1) % period else ATTENDING for index in range(count)]
    else:
        types = recurrent.read_layer_types(config, "layer_types", count)
    recurrent.require_attention(config, types)
    return [each == RECURRENT for each in types]
