"""What a back end does. `reference` is plain torch; `cpu` and `cuda` are tested against it.

An op computes in float32 and rounds once, to the dtype of its inputs. A kernel's result for a row
depends on that row alone, never on its batch.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from pelton_kernels.deltanet import DeltaRule
from pelton_kernels.encoder import EncoderOps
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.mamba import MambaRule
from pelton_kernels.recurrence import States, StateWork
from pelton_kernels.types import (
    SILU,
    Activation,
    AttentionKind,
    AttentionPlan,
    Batch,
    DraftRows,
    Experts,
    Heads,
    Ints,
    LogitsProcessors,
    LogProbabilities,
    MovablePlan,
    Norm,
    Pointwise,
    Prefixes,
    Spans,
    StepShape,
)
from pelton_kernels.weights import Weight


class GemmOps(Protocol):
    def pack(self, weight: Weight) -> Weight:
        """Lay a matrix out for the other ops."""

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        """Whether, with these matrices, a row has the same bits in any batch up to that size."""

    def begin_step(
        self, tokens: Tensor, pending: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        """Enter each row's page in its block table; return its token's embedding times `scale`.

        A negative token t stands for `pending[~t]`; if that is negative too, for token 0.
        """

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor: ...

    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """Set residual = (residual + post_norm(pending)) * scale, rounded, and return its norm.

        With no `norm` it returns the residual. `scale` is one float32.
        """

    def norm_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, out: Tensor | None = None
    ) -> Tensor:
        """`linear` of x's norm. Here and below, x is taken as it is if there is no `norm`."""

    def qkv_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Project x's norm; apply `heads`; store k and v; return q as [rows, heads, size].

        `kv` is one layer's pool, [pages, KV heads, 2, PAGE_TOKENS, head size]. An FP8 pool takes
        the rounded k and v and rounds them again, with a scale of 1.
        """

    def gated_gemm(
        self, x: Tensor, norm: Norm | None, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        """The activation of `norm_gemm`, whose outputs alternate gate, up."""

    def pointwise_gemm(
        self, x: Tensor, weight: Weight, function: Pointwise, norm: Norm | None = None
    ) -> Tensor:
        """The function of `norm_gemm`'s rounded outputs."""

    def pointwise(self, x: Tensor, function: Pointwise) -> Tensor:
        """What `pointwise_gemm` does after its GEMM, with the same bits. It returns x, changed."""

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        """The activation of `gate`, with norm(projected) + looked_up as its up values.

        Those two may be some columns of wider tensors.
        """

    def residual_gemm(self, x: Tensor, weight: Weight, residual: Tensor) -> Tensor | None:
        """Add `linear` to the residual, or return it for the next `add_rms_norm` to add."""

    def copy_rows(self, source: Tensor, out: Tensor, scale: float) -> None:
        """Set out = source * scale. `out` may be some columns of a wider tensor."""

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        """Replace each by cap * tanh(logit / cap)."""


class AdapterOps(Protocol):
    """LoRA is added between a GEMM and its epilogue, so the epilogues are ops here too."""

    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        """`linear`, plus (x times `down`, rounded) times `up` of each row's adapter.

        A row with no adapter, or with one of rank 0, has the bits of `linear`.
        """

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """What `gated_gemm` does after its GEMM, with the same bits."""

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        """What `qkv_gemm` does after its GEMM, with the same bits."""


class MoeOps(Protocol):
    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts, plus `extra`, which is a shared expert's result.

        A row takes the experts with the largest of its rounded logits; ties go to the lowest.
        Their weights are a float32 softmax, unless `experts` has a `score_bias`. Each expert's two
        GEMMs round as a dense MLP's do, and the results are added in float32, in order of index.
        A row whose logits are not finite harms no other. `batch` is that of these rows, so that
        padding can be skipped. The router reads `routed`, of any width, if that is given.
        """

    def residual_moe(
        self,
        x: Tensor,
        norm: Norm | None,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None,
        residual: Tensor,
    ) -> Tensor | None:
        """Add `moe` of x's norm to the residual, or return it for the next `add_rms_norm`."""


class Planner(Protocol):
    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        """Divide a step's attention into work, on the host. `prefixes` change no bit."""

    def plan_mutual(
        self, spans: Spans, last_keys: Ints, prefixes: Prefixes | None = None
    ) -> AttentionPlan:
        """For an eager step in which the tokens of an image see each other.

        Each row sees up to its last key, which is in its span. Its window still follows its own
        position, and a row whose last key is its own has the bits of `plan_attention`.
        """

    def plan_drafts(self, rows: DraftRows, prefixes: Prefixes | None = None) -> MovablePlan:
        """For a drafter's rows, whose positions the device learns after the plan is made."""

    def attention_room(self, rows: int) -> int:
        """The most words that a plan for this many rows has. All zeros is a plan for no work."""


class AttentionOps(Protocol):
    def planner(self, kind: AttentionKind) -> Planner:
        """Asked once for each kind, at start. A layer's batch carries the plan for its kind."""

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each row attends to its sequence's keys up to its own position: [rows, heads * size].

        Under a plan for drafts, a row's position is its last key in that plan.
        Scores are divided by the root of the head size. With a `window`, a row at position p sees
        the keys after p - window. A page that lies wholly before the window of a span's first row
        may be another sequence's, or hold NaN: neither it nor its entry in the table is read.
        `sinks`, float32 [heads], is one more score for each head's softmax, as it stands, whose
        value is zero.
        """


class RecurrentOps(Protocol):
    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        """The gated delta rule, position by position: [rows, value heads * value size].

        A row of `x` is q, k, v and a gate; one of `rates` is b and a for each value head, and any
        filling. q, k and v are SiLU of their causal convolution. A head's k is scaled to length 1,
        and its q to 1 / sqrt(key size). With decay = exp(-exp(decay log) * softplus(a + bias)):

            correction = (v - decay * k @ S) * sigmoid(b);  S = decay * S + outer(k, correction)

        The result is norm(q @ S, rounded) * silu(gate). S stays in float32, and a row's bits do
        not depend on where spans are cut, or on the state that its own started from.
        """

    def mamba2(self, x: Tensor, rule: MambaRule, states: States, work: StateWork) -> Tensor:
        """Mamba-2's selective scan, position by position: [rows, heads * head size].

        A row of `x` is x, B, C, a gate, dt for each head, and any filling to a multiple of 8.
        x, B and C are SiLU of their causal convolution, rounded. With step = softplus(dt + bias):

            S = exp(-exp(decay log) * step) * S + step * outer(B, x);  y = C @ S + skip * x

        The result is norm((y, rounded) * silu(gate)), if the rule has a norm. S and a row's bits
        are as above. A GPU rounds the operands of these products to bf16.
        """

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        """x * sigmoid(gates). `per_row` takes a row's first gate for all of its values."""


class SamplingOps(Protocol):
    def share(self, memory: Tensor) -> Tensor:
        """Let the device read this host memory, for as long as the result lives."""

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        processors: LogitsProcessors | None = None,
    ) -> None:
        """Choose a token for each row, into `out`, `last_tokens[slot]` and its slot's history.

        `logits` is bf16 or float32, and is left as it is. `settings` has a `SAMPLING_ROW` for each
        row. Penalties, then biases, then the mask apply in float32. A row whose mask has not been
        stamped gets LATE, and one with no finite peak NOT_FINITE.
        """

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        """Of each row's chosen token (a negative one counts as 0) and its `count` likeliest."""


class Ops(
    GemmOps, AdapterOps, MoeOps, AttentionOps, RecurrentOps, SamplingOps, EncoderOps, Protocol
):
    pass


class GraphCapturer(Protocol):
    """CUDA graphs, or their like on the CPU."""

    shapes: Sequence[StepShape]  # that are worth capturing
    drafted_shapes: Sequence[StepShape]  # and these too, if most steps have drafts

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        """Return a quicker way to run `step` again, on the same tensors.

        It is told how many of the rows are live, and may skip the others.
        """

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Like `capture`, while serving: it neither runs `work` nor waits for the device.

        Work of this shape has run before. It may call torch too.
        """
