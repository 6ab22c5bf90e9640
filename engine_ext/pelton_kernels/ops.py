"""What a back end does. `reference` is plain torch; `cpu` and `cuda` are tested against it.

An op computes in float32 and rounds once, to the dtype of its inputs. A kernel's result for a row
depends on that row alone, never on its batch.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from pelton_kernels.types import (
    AttentionPlan,
    Batch,
    Experts,
    Heads,
    LogProbabilities,
    MaskBoard,
    Norm,
    Prefixes,
    Residual,
    Spans,
    StepShape,
)
from pelton_kernels.weights import Weight


class ProjectionOps(Protocol):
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

    def project_qkv(
        self, stream: Residual, norm: Norm, weight: Weight, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Project the stream's norm; apply `heads`; store k and v; return q as [rows, heads, size].

        `kv` is one layer's pool, [pages, KV heads, 2, PAGE_TOKENS, head size]. An FP8 pool takes
        the rounded k and v and rounds them again, with a scale of 1.
        """

    def project_gated(self, stream: Residual, norm: Norm, weight: Weight) -> Tensor:
        """silu(gate) * up of the stream's norm, for outputs that alternate gate, up."""

    def project_into(self, stream: Residual, x: Tensor, weight: Weight) -> None:
        """Add the product to the stream."""

    def project_logits(self, stream: Residual, norm: Norm, weight: Weight, out: Tensor) -> None: ...


class ExpertOps(Protocol):
    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, extra: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each row's experts, plus `extra`, which is a shared expert's result.

        A row takes the experts with the largest of its rounded logits; ties go to the lowest.
        Their weights are a float32 softmax. Each expert's two products round as a dense part's
        do, and the results are added in float32, in order of index. A row whose logits are not
        finite harms no other. `batch` is that of these rows, so that padding can be skipped.
        """

    def project_experts(
        self,
        stream: Residual,
        norm: Norm,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
    ) -> None:
        """Add `mix_experts` of the stream's norm to the stream."""


class AttentionOps(Protocol):
    def plan_attention(self, spans: Spans, prefixes: Prefixes | None = None) -> AttentionPlan:
        """Divide a step's attention into work, on the host. `prefixes` change no bit."""

    def attention_room(self, rows: int) -> int:
        """The most words that a plan for this many rows has. All zeros is a plan for no work."""

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Each row attends to its sequence's keys up to its own position: [rows, heads * size].

        Scores are divided by the root of the head size.
        """


class SamplingOps(Protocol):
    def share(self, memory: Tensor) -> Tensor:
        """Let the device read this host memory, for as long as the result lives."""

    def fetch_masks(
        self, board: MaskBoard, wanted: Tensor, patience: float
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


class RecordingOps(Protocol):
    step_shapes: Sequence[StepShape]  # worth recording

    def record(self, step: Callable[[], None]) -> Callable[[int], None]:
        """Return a quicker way to run `step` again, on the same tensors.

        It is told how many of the rows are live, and may skip the others.
        """


class Ops(ProjectionOps, ExpertOps, AttentionOps, SamplingOps, RecordingOps, Protocol):
    pass
