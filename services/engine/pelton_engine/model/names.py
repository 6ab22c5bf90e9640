"""What a model's tensors are called, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class MlpNames:
    gate_up: tuple[str, ...]  # two modules, or one that holds all
    down: str


@dataclass(frozen=True, slots=True)
class MoeNames:
    """Experts are stored stacked, in two tensors, or apart, in three modules each."""

    router: str = "mlp.gate"
    gate_up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    expert: str = "mlp.experts.{}"
    apart: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    inputs_first: bool = False  # a stack is [experts, inputs, outputs], with gate and up in turn
    shared: MlpNames | None = None  # None: those of a dense MLP
    latent: tuple[str, str] = ("mlp.fc1_latent_proj", "mlp.fc2_latent_proj")
    shared_gate: str = "mlp.shared_expert_gate"
    gains: str = "router.per_expert_scale"
    router_norm: str = "router.scale"
    own_norms: tuple[str, str, str] = (
        "pre_feedforward_layernorm_2",  # before the experts
        "post_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",  # after the shared part
    )


@dataclass(frozen=True, slots=True)
class DeltaNetNames:
    """One module in place of two holds the rows of both, key head by key head."""

    inputs: tuple[str, ...] = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
    rates: tuple[str, ...] = ("linear_attn.in_proj_b", "linear_attn.in_proj_a")
    convolution: str = "linear_attn.conv1d"
    decay_logs: str = "linear_attn.A_log"
    step_bias: str = "linear_attn.dt_bias"
    norm: str = "linear_attn.norm"
    output: str = "linear_attn.out_proj"


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddingNames:
    """The first three hold every layer's share, side by side."""

    embedding: str = "model.embed_tokens_per_layer"
    projection: str = "model.per_layer_model_projection"
    norm: str = "model.per_layer_projection_norm"
    gate: str = "per_layer_input_gate"
    output: str = "per_layer_projection"
    post_norm: str = "post_per_layer_input_norm"


@dataclass(frozen=True, slots=True)
class Names:
    """Of the stored modules. Those of a layer follow its prefix."""

    embedding: str = "model.embed_tokens"
    layer: str = "model.layers.{}"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    sinks: str = "self_attn.sinks"
    deltanet: DeltaNetNames = DeltaNetNames()
    mamba: str = "mamba"  # the module that holds in_proj, conv1d and the rest
    feed_forward_norm: str = "post_attention_layernorm"
    mlp: MlpNames = MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")  # or shared
    moe: MoeNames = MoeNames()
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    ple: PerLayerEmbeddingNames = PerLayerEmbeddingNames()
    stream_scale: str = "layer_scalar"
    unused: tuple[str, ...] = ()  # prefixes, as respelt, of tensors that the model never reads
    respelt: tuple[tuple[str, str], ...] = ()  # a part of a stored name, and what it stands for
    towers: tuple[str, ...] = ()  # prefixes of tensors that text does not need
    roots: tuple[str, ...] = ("",)  # prefixes, as respelt, of all that the model reads
