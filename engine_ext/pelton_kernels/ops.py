"""What a back end does. `reference` is plain torch; `cpu` and `cuda` are tested against it.

An op computes in float32 and rounds once, to the dtype of its inputs. A kernel's result for a row
depends on that row alone, never on its batch.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from pelton_kernels.deltanet import DeltaRule, States, StateWork
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.types import (
    SILU,
    Activation,
    AttentionKind,
    AttentionPlan,
    Batch,
    BitmaskBuffer,
    Experts,
    Heads,
    LogProbabilities,
    Norm,
    Prefixes,
    Residual,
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
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        """Enter each row's page in its block table; return its token's embedding times `scale`.

        A negative token stands for `last_tokens[slot]`; if that is negative too, for token 0.
        """

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor: ...

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        """Add what is pending to the stream, rounding the sum, and return its norm."""

    def settle(self, stream: Residual) -> Tensor:
        """Add what is pending through its `post_norm`, and return the stream's own values."""

    def narrow(self, stream: Residual, rows: Tensor, batch: Batch) -> None:
        """Keep only these rows of the stream. The rest of the step is for them, and `batch`."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`. A back end is one rank."""

    def qkv_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Project the stream's norm; apply `heads`; store k and v; return q as [rows, heads, size].

        `kv` is one layer's pool, [pages, KV heads, 2, PAGE_TOKENS, head size]. An FP8 pool takes
        the rounded k and v and rounds them again, with a scale of 1.
        """

    def gated_gemm(
        self, stream: Residual, norm: Norm, weight: Weight, activation: Activation = SILU
    ) -> Tensor:
        """The activation of the GEMM of the stream's norm, whose outputs alternate gate, up."""

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        """The activation of `gate`, with norm(projected) + looked_up as its up values.

        Those two may be some columns of wider tensors.
        """

    def residual_gemm(self, stream: Residual, x: Tensor, weight: Weight) -> None:
        """Add the GEMM to the stream."""

    def logits_gemm(self, stream: Residual, norm: Norm, weight: Weight, out: Tensor) -> None: ...

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        """Replace each by cap * tanh(logit / cap)."""


class AdapterOps(Protocol):
    """With these, and the passes that the projections are made of, a GEMM can gain something."""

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
        Their weights are a float32 softmax. Each expert's two GEMMs round as a dense part's
        do, and the results are added in float32, in order of index. A row whose logits are not
        finite harms no other. `batch` is that of these rows, so that padding can be skipped.
        The router reads `routed` in place of x, if that is given.
        """

    def residual_moe(
        self,
        stream: Residual,
        norm: Norm,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
    ) -> None:
        """Add `moe` of the stream's norm to the stream."""


class Planner(Protocol):
    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        """Divide a step's attention into work, on the host. `prefixes` change no bit."""

    def attention_room(self, rows: int) -> int:
        """The most words that a plan for this many rows has. All zeros is a plan for no work."""


class AttentionOps(Planner, Protocol):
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

        Scores are divided by the root of the head size. With a `window`, a row at position p sees
        the keys after p - window. A page that lies wholly before the window of a span's first row
        may be another sequence's, or hold NaN: neither it nor its entry in the table is read.
        `sinks`, float32 [heads], is one more score for each head's softmax, as it stands, whose
        value is zero.
        """


class DeltaNetOps(Protocol):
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

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        """x * sigmoid(gates). `per_row` takes a row's first gate for all of its values."""


class SamplingOps(Protocol):
    def share(self, memory: Tensor) -> Tensor:
        """Let the device read this host memory, for as long as the result lives."""

    def fetch_masks(
        self, bitmasks: BitmaskBuffer, wanted: Tensor, patience: float
    ) -> tuple[Tensor, Tensor]:
        """Each row's mask as it stands now, and whether it is late: its stamp is not yet there.

        `wanted` holds a row of the board and a stamp, for which a kernel may wait `patience` s.
        """

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        """Choose a token per row, into `out` and `last_tokens[slot]`; -1 if the row is not finite.

        `logits` is bf16 or float32 and `settings` holds a `SAMPLING_ROW` per row. Token t may be
        chosen only if bit t % 32 of the int32 `allowed[row, t // 32]` is set.
        """

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        """Of each row's chosen token (a negative one counts as 0) and its `count` likeliest."""


class GraphOps(Protocol):
    step_shapes: Sequence[StepShape]  # worth recording

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        """Return a quicker way to run `step` again, on the same tensors.

        It is told how many of the rows are live, and may skip the others.
        """


class Ops(
    GemmOps,
    AdapterOps,
    MoeOps,
    AttentionOps,
    DeltaNetOps,
    SamplingOps,
    GraphOps,
    Protocol,
):
    pass
