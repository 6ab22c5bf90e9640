"""The models that are measured, each as its config.json."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.drafters import DRAFTERS
from benchmarks.formats import FORMATS
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import describe
from pelton_engine.model.layers.recurrent import recurrent_sizes
from pelton_engine.model.loading import quant
from pelton_engine.model.spec import Attention, ModelSpec, Moe

BF16_BYTES = 2


@dataclass(frozen=True, slots=True)
class Shape:
    config: Mapping[str, object]
    drafter: Mapping[str, object] | None = None

    @property
    def spec(self) -> ModelSpec:
        return describe(Settings(Path("config.json"), self.config))

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def kv_bytes(self) -> int:
        """Of one token, in the layers that keep every token."""
        return sum(_token_bytes(each) for each in self.spec.attentions.values() if not each.window)

    def window_bytes(self, prompt: int, output: int) -> int:
        """What the layers with a window read while one request decodes."""
        windowed = Counter(each for each in self.spec.attentions.values() if each.window)
        return sum(
            layers * _token_bytes(each) * (_keys(each, prompt + output - 1) - _keys(each, prompt))
            for each, layers in windowed.items()
        )

    @property
    def state_bytes(self) -> int:
        """Of one request's recurrent layers, which each of its steps reads."""
        parts = self.spec.recurrent_mixers.values()
        return sum(4 * math.prod(recurrent_sizes(each).matrices) for each in parts)

    def step_bytes(self, tokens: int = 1) -> float:
        """The weights that a step of this many tokens reads: the projections and the head."""
        spec = self.spec
        parameters: float = spec.step_parameters
        for part in (layer.feed_forward for layer in spec.layers):
            if isinstance(part, Moe):  # under an even spread
                untouched = (1 - part.chosen / part.count) ** (tokens - 1)
                parameters += part.idle_parameters(spec.hidden_size) * (1 - untouched)
        return BF16_BYTES * parameters - self._saved_bytes(tokens)

    def _saved_bytes(self, tokens: int) -> float:
        """Of those, by quantized matrices. Only experts' have three axes."""
        quantization = quant.describe(Settings(Path("config.json"), self.config))
        parts = (layer.feed_forward for layer in self.spec.layers)
        moe = next((part for part in parts if isinstance(part, Moe)), None)
        touched = 1 - (1 - moe.chosen / moe.count) ** tokens if moe else 1
        return sum(
            (BF16_BYTES * math.prod(shape) - scheme.loaded_bytes(shape, BF16_BYTES))
            * (touched if len(shape) == 3 else 1)
            for scheme, shape in (quantization.matrices(self.spec) if quantization else [])
        )

    def prompt_flops(self, tokens: int) -> int:
        spec = self.spec
        scores = sum(
            a.query_heads * a.head_size * _keys(a, tokens) for a in spec.attentions.values()
        )
        return 2 * tokens * spec.projection_parameters + 4 * scores

    def with_values(self, **values: object) -> "Shape":
        return replace(self, config={**self.config, **values})


def _token_bytes(attention: Attention) -> int:
    return BF16_BYTES * 2 * attention.kv_heads * attention.head_size


def _keys(attention: Attention, tokens: int) -> int:
    """That a text's tokens see, added up."""
    return (tokens**2 - max(tokens - (attention.window or tokens), 0) ** 2) // 2


def _shape(family: Mapping[str, object], *sizes: int, tied: bool) -> Shape:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size")
    heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
    config = {**family, "dtype": "bfloat16", "tie_word_embeddings": tied}
    return Shape(config | dict(zip(keys + heads, sizes, strict=True)))


_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000.0,
}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262_208,
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = {
    "model_type": "gemma4_unified_text",
    "vocab_size": 262_144,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 30.0,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": FORMATS["mxfp4"],
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mtp_num_hidden_layers": 1,
}
_NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131_072,
    "max_position_embeddings": 262_144,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_shared_experts": 1,
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_GRANITE_H_350M = {
    "model_type": "granitemoehybrid",
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "vocab_size": 100_352,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-5,
    "position_embedding_type": "nope",
    "layer_types": ["attention" if index in (10, 13, 17, 27) else "mamba" for index in range(32)],
    "mamba_n_heads": 48,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 2048,
}


_QWEN3_5_4B_TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2560,
    "patch_size": 16,
    "spatial_merge_size": 2,
}


def _hybrid(value_heads: int, *sizes: int, tied: bool) -> Shape:
    return _shape(_QWEN3_5 | {"linear_num_value_heads": value_heads}, *sizes, tied=tied)


def _with_tower(text: Shape, **changes: int) -> Shape:
    tower = _QWEN3_5_4B_TOWER | changes
    return Shape({"model_type": "qwen3_5", "text_config": text.config, "vision_config": tower})


SHAPES = {
    "0.6B": _shape(_QWEN3, 28, 1024, 3072, 16, 8, 128, tied=True),
    "1B": _shape(_LLAMA, 16, 2048, 8192, 32, 8, 64, tied=True),
    "3B": _shape(_LLAMA, 28, 3072, 8192, 24, 8, 128, tied=True),
    "8B": _shape(_LLAMA, 32, 4096, 14336, 32, 8, 128, tied=False),
    "qwen3-4B": _shape(_QWEN3, 36, 2560, 9728, 32, 8, 128, tied=True),
    "qwen3-14B": _shape(_QWEN3, 40, 5120, 17408, 40, 8, 128, tied=False),
    "30B-A3B": _shape(_QWEN3_MOE, 48, 2048, 6144, 32, 4, 128, tied=False),
    "gemma3-4B": _shape(_GEMMA3, 34, 2560, 10240, 8, 4, 256, tied=True),
    "gemma4-12B": _shape(_GEMMA4, 48, 3840, 15360, 16, 8, 256, tied=True),
    "gpt-oss-20b": _shape(_GPT_OSS, 24, 2880, 2880, 64, 8, 64, tied=False),
    "qwen3.5-0.8B": _hybrid(16, 24, 1024, 3584, 8, 2, 256, tied=True),
    "qwen3.5-4B": _hybrid(32, 32, 2560, 9216, 16, 4, 256, tied=True),
    "qwen3.5-9B": _hybrid(32, 32, 4096, 12288, 16, 4, 256, tied=False),
    "qwen3.5-27B": _hybrid(48, 64, 5120, 17408, 24, 4, 256, tied=False),
    "nemotron3-30B-A3B": _shape(_NEMOTRON_3_NANO, 52, 2688, 1856, 32, 2, 128, tied=False),
    "granite4-h-350M": _shape(_GRANITE_H_350M, 32, 768, 2048, 12, 4, 64, tied=True),
    "tiny": _shape(_LLAMA, 2, 128, 256, 2, 1, 64, tied=True),  # tests the benchmark on a CPU
}
SHAPES["qwen3.5-4B-vision"] = _with_tower(SHAPES["qwen3.5-4B"])
SHAPES["tiny-vision"] = _with_tower(
    _hybrid(16, 4, 128, 256, 2, 1, 256, tied=True).with_values(vocab_size=1024),
    depth=1,
    out_hidden_size=128,
)
SHAPES["nemotron3-cut"] = SHAPES["nemotron3-30B-A3B"].with_values(  # small enough for a CPU
    num_hidden_layers=6, hybrid_override_pattern="MEMEM*", n_routed_experts=16, vocab_size=49_152
)
SHAPES |= {name: replace(SHAPES[name], drafter=config) for name, config in DRAFTERS.items()}
SHAPES |= {
    f"{name}-{format}": SHAPES[name].with_values(quantization_config=FORMATS[format])
    for name in ("8B", "qwen3-14B", "30B-A3B", "qwen3.5-27B")
    for format in ("awq", "fp8", "nvfp4")
}
