"""A model's sizes and settings, in one spelling."""

from dataclasses import dataclass
from pathlib import Path

from pelton_engine.model.settings import Settings

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class ModelConfig:
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    tied_embeddings: bool
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    sliding_window: int | None = None  # set when it is what caps max_context

    @property
    def projection_parameters(self) -> int:
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden_size * (attention + 3 * self.mlp_size)


def read_model_config(folder: Path) -> ModelConfig:
    """Reads config.json, and refuses any setting that would change the maths unnoticed."""
    settings = Settings.read(folder / "config.json")
    family = _family(settings)
    _refuse_unsupported(settings)
    hidden_size = settings.count("hidden_size")
    query_heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise settings.error(
            f"num_attention_heads {query_heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    positions = settings.count("max_position_embeddings")
    window = _sliding_window(settings, family)
    if window is not None and window >= positions:
        window = None
    rope_theta, rope_scaling = _rope(settings)
    return ModelConfig(
        layers=settings.count("num_hidden_layers"),
        hidden_size=hidden_size,
        mlp_size=settings.count("intermediate_size"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=settings.count(
            "head_dim", 128 if family == "qwen3" else hidden_size // query_heads
        ),
        vocab_size=settings.count("vocab_size"),
        max_context=window or positions,
        norm_eps=settings.positive("rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tied_embeddings=settings.flag("tie_word_embeddings"),
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        sliding_window=window,
    )


def _family(settings: Settings) -> str:
    declared = settings.get("architectures") or [settings.get("model_type")]
    name = declared[0] if isinstance(declared, list) else declared
    for family, architecture in ARCHITECTURES.items():
        if name in (family, architecture):
            return family
    raise settings.error(
        f"architecture {name!r} is not supported; use one of {', '.join(ARCHITECTURES.values())}"
    )


def _refuse_unsupported(settings: Settings) -> None:
    if settings.get("quantization_config") or settings.get("quantization"):
        raise settings.error("the checkpoint is pre-quantized; use its bf16, fp16 or fp32 original")
    settings.require("hidden_act", "silu", "swish")
    settings.require("attention_bias", False)
    settings.require("mlp_bias", False)
    settings.require("rope_interleaved", False)
    settings.require("partial_rotary_factor", 1)
    settings.require("is_causal", True)


def _sliding_window(settings: Settings, family: str) -> int | None:
    """Within its window a model attends to everything, so a capped context is exact."""
    if family != "mistral" and not settings.flag("use_sliding_window"):
        return None
    if settings.is_null("sliding_window"):
        return None
    return settings.count("sliding_window", 4096)


def _rope(settings: Settings) -> tuple[float, Llama3Scaling | None]:
    rope = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    rope.require("partial_rotary_factor", 1)
    theta = settings.positive("rope_theta", 10_000.0)
    theta = rope.positive("rope_theta", theta)
    type_key = "rope_type" if rope.get("rope_type") else "type"
    if rope.get("factor") and not rope.get(type_key):
        raise rope.error("rope_type is missing beside the RoPE factor")
    rope.require(type_key, "default", "llama3")
    if rope.get(type_key) != "llama3":
        return theta, None
    scaling = Llama3Scaling(
        factor=rope.positive("factor"),
        low_freq_factor=rope.positive("low_freq_factor"),
        high_freq_factor=rope.positive("high_freq_factor"),
        original_context=rope.count("original_max_position_embeddings"),
    )
    if scaling.low_freq_factor >= scaling.high_freq_factor:
        raise rope.error("low_freq_factor must be below high_freq_factor")
    return theta, scaling
