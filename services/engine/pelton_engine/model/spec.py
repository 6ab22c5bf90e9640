"""What a model computes, as plain data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from pelton_engine.model.names import Names

EMBEDDING = -1  # in place of a layer's index: the stream before the first


@dataclass(frozen=True, slots=True)
class FixedScaling:
    """Slows each pair of a head's values down, so that RoPE reaches further than it was trained."""

    divisors: tuple[float, ...]  # of each pair's frequency
    beyond: int = 0  # it applies to a text longer than this


@dataclass(frozen=True, slots=True)
class RampScaling:
    """Pairs that turn often within the original context keep their speed; slow ones are slowed."""

    factor: float
    fewest_rotations: float  # up to which a pair is slowed by the whole factor
    most_rotations: float  # from which it keeps its speed
    original_context: int


@dataclass(frozen=True, slots=True)
class Rope:
    theta: float
    size: int  # of a head's values, from the first, that are turned
    scalings: tuple[FixedScaling | RampScaling, ...] = ()  # the last that applies is used
    gain: float = 1.0  # on the turned values of q and k
    ignored: tuple[str, ...] = ()  # settings that transformers does not know either

    def short_tokens(self, context: int) -> int:
        """Up to which length a text takes another scaling than one that fills the context."""
        lengths = (each.beyond for each in self.scalings if isinstance(each, FixedScaling))
        return max((length for length in lengths if length < context), default=0)


@dataclass(frozen=True, slots=True)
class QueryGrowth:
    """A query is scaled by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, slots=True)
class Attention:
    query_heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    scale: float | None = None  # of the scores; None is 1 / sqrt(head size)
    query_growth: QueryGrowth | None = None
    head_norms: bool = False  # over each q and k head
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None  # the keys that a token sees, its own among them
    sinks: bool = False  # each head has a learnt score, which takes weight from the keys
    value_norm: bool = False  # over each v head, with no weight
    keys_as_values: bool = False  # v is k's projection, before k's norm and RoPE
    kv_of: int | None = None  # it has only queries, and attends to this earlier layer's KV
    output_gate: bool = False  # each value of the result is scaled by a sigmoid, stored after its q
    kv_scales: tuple[float, float] = (1.0, 1.0)  # the cache holds k and v divided by these

    def parameters(self, hidden_size: int) -> int:
        kv_heads = self.kv_heads if self.kv_of is None else 0
        heads = (2 + self.output_gate) * self.query_heads + 2 * kv_heads
        return heads * self.head_size * hidden_size

    def splits_into(self, ranks: int) -> bool:
        """With more ranks than KV heads, several have a copy of each."""
        fewer, more = sorted((self.kv_heads, ranks))
        return self.query_heads % ranks == 0 and more % fewer == 0

    def share(self, ranks: int) -> Self:
        kv_heads = max(1, self.kv_heads // ranks)
        return replace(self, query_heads=self.query_heads // ranks, kv_heads=kv_heads)


@dataclass(frozen=True, slots=True)
class GatedDeltaNet:
    """The gated delta rule: each value head keeps a matrix, which every token corrects."""

    key_heads: int  # each serves as many value heads as the next
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the causal convolution over q, k and v

    def parameters(self, hidden_size: int) -> int:
        of_value_heads = self.value_heads * (3 * self.value_size + 2)
        return (2 * self.key_heads * self.key_size + of_value_heads) * hidden_size

    def splits_into(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def share(self, ranks: int) -> Self:
        keys, values = self.key_heads // ranks, self.value_heads // ranks
        return replace(self, key_heads=keys, value_heads=values)


@dataclass(frozen=True, slots=True)
class Mamba2:
    """Each head keeps a matrix, which every token lets decay and adds to."""

    heads: int
    head_size: int
    groups: int  # of heads, which have the same B and C and are normed together
    state_size: int
    taps: int  # of the causal convolution over x, B and C
    filter_bias: bool = True
    bias: bool = False  # on both projections
    group_ranks: int = 1  # that have a part of each group

    def parameters(self, hidden_size: int) -> int:
        of_heads = self.heads * (3 * self.head_size + 1)
        return (2 * self.groups * self.state_size + of_heads) * hidden_size

    def splits_into(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.groups % ranks == 0 or ranks % self.groups == 0)

    def share(self, ranks: int) -> Self:
        groups, group_ranks = max(1, self.groups // ranks), max(1, ranks // self.groups)
        return replace(self, heads=self.heads // ranks, groups=groups, group_ranks=group_ranks)


Recurrent = GatedDeltaNet | Mamba2


@dataclass(frozen=True, slots=True)
class Swish:
    """gate * sigmoid(slope * gate) * (up + up_shift). As it stands, silu(gate) * up."""

    slope: float = 1.0
    limit: float = math.inf  # gate is first clamped to it from above, and up from both sides
    up_shift: float = 0.0


@dataclass(frozen=True, slots=True)
class Gelu:
    """gelu(gate) * up, in its form with tanh."""


@dataclass(frozen=True, slots=True)
class SquaredRelu:
    """relu(up)². There is no gate."""


Gating = Swish | Gelu | SquaredRelu


def _matrices(gating: Gating) -> int:
    return 2 if isinstance(gating, SquaredRelu) else 3


@dataclass(frozen=True, slots=True)
class Mlp:
    """down(gating(gate(x), up(x)))"""

    width: int
    bias: bool = False
    gating: Gating = Swish()

    def parameters(self, hidden_size: int) -> int:
        return _matrices(self.gating) * self.width * hidden_size


@dataclass(frozen=True, slots=True)
class Moe:
    """Experts. A router weighs them for each token, which takes the heaviest few."""

    count: int
    chosen: int
    width: int  # of one expert
    renormalizes: bool  # the chosen weights add up to 1; otherwise those of all experts do
    shared: Mlp | None = None  # every token takes it too, with a weight of 1
    shared_gate: bool = False  # or with the sigmoid of a GEMM as its weight
    gating: Gating = Swish()
    bias: bool = False  # on the router and on each expert's GEMMs
    gains: bool = False  # a learnt factor on each expert's weight
    # The router, the experts and the shared part each read a norm of their own, and the experts'
    # sum and the shared part's result each pass one.
    own_norms: bool = False
    # Weights are sigmoids in place of a softmax, and a learnt bias on them counts only in choosing.
    sigmoid: bool = False
    scale: float = 1.0  # on every weight, in place of `gains`
    latent_size: int | None = None  # the experts work between projections to and from this size

    def parameters(self, hidden_size: int) -> int:
        shared = self.shared.parameters(hidden_size) if self.shared else 0
        router_and_latent = (self.count + 2 * (self.latent_size or 0)) * hidden_size
        return router_and_latent + self.chosen * self._expert_parameters(hidden_size) + shared

    def idle_parameters(self, hidden_size: int) -> int:
        return (self.count - self.chosen) * self._expert_parameters(hidden_size)

    def _expert_parameters(self, hidden_size: int) -> int:
        return _matrices(self.gating) * self.width * (self.latent_size or hidden_size)


@dataclass(frozen=True, slots=True)
class Layer:
    """Each part reads a norm of the residual stream, and adds its result to the stream."""

    mixer: Attention | Recurrent | None
    feed_forward: Mlp | Moe | None
    post_norms: bool = False  # each part's result passes a norm on its way to the stream
    ple_width: int = 0  # of an embedding of its own, which a third part gates by the stream
    scales_stream: bool = False  # by a learnt factor at its end; only with `post_norms`

    @property
    def parts(self) -> list[Attention | Recurrent | Mlp | Moe]:
        return [part for part in (self.mixer, self.feed_forward) if part]

    def with_mixer(self, **changes: object) -> Self:
        if self.mixer is None:
            return self
        return replace(self, mixer=replace(self.mixer, **changes))  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class MtpHead:
    """A multi-token prediction head: a few layers of its own, and the names of the rest."""

    like: tuple[int, ...]  # the model's layers that its own have the shapes of
    embedding_norm: str = "mtp.pre_fc_norm_embedding"
    hidden_norm: str = "mtp.pre_fc_norm_hidden"
    fc: str = "mtp.fc"
    final_norm: str = "mtp.norm"


@dataclass(frozen=True, slots=True)
class ModelSpec:
    hidden_size: int
    vocab_size: int
    positions: int  # that it was trained for
    layers: tuple[Layer, ...]
    norm_eps: float
    tied_embeddings: bool
    norm_offset: float = 0.0  # a norm scales by this plus its weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what each part adds to the stream
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    names: Names = field(default_factory=Names)
    has_head: bool = True  # without one, its final norm's result stands for its logits
    mtp: MtpHead | None = None  # that its checkpoints may hold
    keeps_windows: bool = False  # its windowed layers differ in more than what they no longer see

    @property
    def stream_eps(self) -> float:
        """The stream is kept divided by the residual scale, so that no part has to apply it.

        A norm cannot tell, except by its epsilon.
        """
        return self.norm_eps / self.residual_scale**2

    @property
    def projection_parameters(self) -> int:
        """That the layers multiply a token by."""
        parts = (part for layer in self.layers for part in layer.parts)
        of_inputs = 3 * self.ple_width * self.hidden_size
        return sum(part.parameters(self.hidden_size) for part in parts) + of_inputs

    @property
    def ple_width(self) -> int:
        """Of all the layers' own embeddings."""
        return sum(layer.ple_width for layer in self.layers)

    @property
    def step_parameters(self) -> int:
        """That a step of one token reads."""
        return self.projection_parameters + self.vocab_size * self.hidden_size

    @property
    def stored_parameters(self) -> int:
        """Of all its matrices."""
        parts = (layer.feed_forward for layer in self.layers)
        idle = sum(p.idle_parameters(self.hidden_size) for p in parts if isinstance(p, Moe))
        embedding = 0 if self.tied_embeddings else self.vocab_size * self.hidden_size
        return self.step_parameters + idle + embedding + self.vocab_size * self.ple_width

    @property
    def attentions(self) -> dict[int, Attention]:
        """By the layer's index."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, Attention)}

    @property
    def recurrent_mixers(self) -> dict[int, Recurrent]:
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, Recurrent)}

    @property
    def attention(self) -> Attention:
        """The first with no window, or else the first. A step's own plan is for such heads."""
        return min(self.attentions.values(), key=lambda each: each.window is not None)

    @property
    def rank_counts(self) -> list[int]:
        """Into which its heads can be split."""
        counts = range(1, self.attention.query_heads + 1)
        mixers = {layer.mixer for layer in self.layers if layer.mixer}
        return [ranks for ranks in counts if all(mixer.splits_into(ranks) for mixer in mixers)]

    def share(self, ranks: int) -> Self:
        """With the heads of one rank."""
        return self.with_layers(
            replace(layer, mixer=layer.mixer and layer.mixer.share(ranks)) for layer in self.layers
        )

    def within(self, context: int | None) -> Self:
        """For at most so many tokens, and without the windows that they never fill."""
        context = min(self.positions, context or self.positions)
        attentions = {} if self.keeps_windows else self.attentions
        wide = [i for i, each in attentions.items() if (each.window or 0) >= context]
        return replace(self, positions=context).with_layers(
            layer.with_mixer(window=None) if index in wide else layer
            for index, layer in enumerate(self.layers)
        )

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        return replace(self, layers=tuple(layers))

    def with_mixers(self, **changes: object) -> Self:
        return self.with_layers(layer.with_mixer(**changes) for layer in self.layers)

    def with_feed_forward(self, part: Mlp | Moe) -> Self:
        return self.with_layers(replace(layer, feed_forward=part) for layer in self.layers)

    def with_names(self, **changes: object) -> Self:
        return replace(self, names=replace(self.names, **changes))  # type: ignore[arg-type]
