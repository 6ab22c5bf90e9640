"""The arguments that ops share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pelton_kernels.weights import Weight

PAGE_TOKENS = 16

Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]

# One row of `Ops.sample`'s settings. It travels to the device as eight int32 words.
SAMPLING_ROW = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("position", np.int32),  # of the token being chosen
        ("slot", np.int32),  # where in `last_tokens` the choice is kept
    ]
)


class Spans(NamedTuple):
    """A step's runs of consecutive tokens, on the host. Their rows lie back to back."""

    slots: Ints
    starts: Ints
    lengths: Ints


class Prefixes(NamedTuple):
    """By slot. Those of one group have the same pages for their first `keys` positions."""

    groups: Ints
    keys: Ints


class AttentionKind(NamedTuple):
    """Layers of one kind share a step's plan."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # the keys that a row sees, its own among them


class AttentionPlan(NamedTuple):
    """Both fields mean something only to the back end that made them."""

    words: Ints = np.zeros(0, np.int32)
    kernels: int = 0  # a bit for each kernel that has work


class StepShape(NamedTuple):
    """What a graph can run: a step of no more rows, that needs no other attention kernel."""

    rows: int
    kernels: int = 0
    narrows: bool = False  # whether it goes on to logits with only some of its rows


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's rows, on the device. Every tensor is int32."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows] the row's line in `block_tables`
    cache_rows: Tensor  # [rows] page * PAGE_TOKENS + offset: where the row's KV is kept
    block_tables: Tensor  # [slots, pages per sequence]
    attention_work: Tensor  # an `AttentionPlan`'s words
    attention_kernels: int = 0
    padding_slot: int = -1  # its rows only pad the step, and an op may skip them


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # in the dtype of the activations, or float32
    eps: float
    gain: float = 1.0  # on the result, before it is rounded


class Activation(NamedTuple):
    """g * sigmoid(slope * g + cubic * g³) * (u + up_shift), of a gate g and an up value u.

    First g is clamped to `limit` from above, and u from both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_shift: float = 0.0


SILU = Activation()


@dataclass(frozen=True, slots=True)
class Heads:
    """What happens to the q, k and v heads between their projection and attention.

    RoPE turns neighbouring values, so the rows of q and k are interleaved at load. A turn may
    scale as well, which is how a model sets the scale of its scores.
    """

    query_cos_sin: Tensor  # [positions, head size / 2, 2] float32 cosine and sine
    key_cos_sin: Tensor | None  # None: the GEMM has only queries, and no KV is written
    bias: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Experts:
    """Gated feed-forward parts of width W, which is padded with zeros to a multiple of 64."""

    router: Weight  # [count, padded with zeros to a multiple of 64, H]; always PLAIN
    gate_up: Weight  # [count * 2W, H] expert after expert; a row of gate, then one of up
    down: Weight  # [count * H, W]
    count: int
    chosen: int  # by each row
    renormalizes: bool  # whether the softmax is over the chosen alone
    activation: Activation = SILU
    gains: Tensor | None = None  # [count] float32, on each expert's weight after the softmax


class PostNorm(NamedTuple):
    """A part's result joins the stream as (values + norm(pending)) * scale."""

    norm: Norm
    scale: Tensor | None = None  # [1] float32


@dataclass(slots=True)
class Residual:
    """The residual stream: `values + pending`. The next norm does the add."""

    values: Tensor
    pending: Tensor | None = None
    post_norm: PostNorm | None = None  # of what is pending
    beside: tuple[Tensor, ...] = ()  # what else later layers read, with the same rows

    def take(self, rows: Tensor) -> "Residual":
        pending = None if self.pending is None else self.pending.index_select(0, rows)
        beside = tuple(each.index_select(0, rows) for each in self.beside)
        return Residual(self.values.index_select(0, rows), pending, self.post_norm, beside)

    def keep(self, rows: Tensor) -> None:
        kept = self.take(rows)
        self.values, self.pending, self.beside = kept.values, kept.pending, kept.beside

    def pop_pending(self) -> tuple[Tensor | None, PostNorm | None]:
        popped, self.pending, self.post_norm = (self.pending, self.post_norm), None, None
        return popped


class BitmaskBuffer(NamedTuple):
    """Host memory in which another process writes a row's mask, and then its stamp."""

    stamps: Tensor  # [rows, 2] int32
    masks: Tensor  # [rows, a multiple of 4] int32


class LogProbabilities(NamedTuple):
    chosen: Tensor  # [rows] float32
    top_ids: Tensor  # [rows, count] int32, likeliest first, ties by lowest ID
    top_values: Tensor  # [rows, count] float32


def count_up(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, back to back."""
    offsets = (starts - lengths.cumsum(dtype=np.int32) + lengths).repeat(lengths)
    counted: Ints = offsets + np.arange(len(offsets), dtype=np.int32)
    return counted
