"""What an encoder's layers compute and what their tensors are called, as plain data."""

from dataclasses import dataclass
from enum import Enum

from pelton_engine.model.config.settings import Settings

# By the names that transformers has for them.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Norms(Enum):
    """Where attention and the MLP have their norms."""

    BEFORE = "before"  # x + part(norm(x))
    AFTER = "after"  # norm(x + part(x))
    AROUND = "around"  # x + post_norm(part(norm(x)))


@dataclass(frozen=True, slots=True)
class EncoderNames:
    """Of the stored modules. The others follow the layer's prefix."""

    layer: str
    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one
    output: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)  # or gate and up
    down: str = "mlp.fc2"
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    weight_name: str = "weight"  # of a matrix, within its module


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    hidden_size: int
    layers: int
    heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    names: EncoderNames
    activation: str = "gelu"  # gelu or gelu_tanh; with a gate, gelu_tanh or silu
    norms: Norms = Norms.BEFORE
    rms_norms: bool = False  # else they are LayerNorms
    attention_bias: bool = True
    mlp_bias: bool = True
    rope_span: int = 0  # of each so many stored values, RoPE pairs the two halves. 0 is no RoPE
    head_norms: bool = False  # RMS, before RoPE: over each q and k head, and over v with no weight
    scale: float | None = None  # of the scores; None is 1 / sqrt(head size)
    clips: bool = False  # each module has bounds for its inputs and its outputs

    @property
    def is_gated(self) -> bool:
        return len(self.names.up) == 2

    @property
    def projection_parameters(self) -> int:
        """That the layers multiply a row by."""
        widths = 4 * self.heads * self.head_size + (2 + self.is_gated) * self.mlp_width
        return self.layers * widths * self.hidden_size


def read_activation(config: Settings, key: str, default: str, gated: bool = False) -> str:
    lacking = "gelu" if gated else "silu"
    config.require(key, *(name for name, kind in _ACTIVATIONS.items() if kind != lacking))
    return _ACTIVATIONS[config.get(key, default)]
