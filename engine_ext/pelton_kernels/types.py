"""The arguments that ops share."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pelton_kernels.weights import Weight

PAGE_TOKENS = 16

Ints = NDArray[np.int32]
Flags = NDArray[np.bool_]

# One row of `Ops.sample`'s settings, as in csrc/sampling_row.h. Zeros turn a processor off.
SAMPLING_ROW = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("position", np.int32),  # of the token being chosen
        ("slot", np.int32),
        ("has_penalties", np.int32),
        ("repetition_penalty", np.float32),  # counts the whole history
        ("presence_penalty", np.float32),  # these two count what follows the prompt
        ("frequency_penalty", np.float32),
        ("prompt_tokens", np.int32),
        ("biases", np.int32),  # how many of its slot's apply
        ("has_mask", np.int32),
        ("mask_row", np.int32),  # whose stamp must be (mask_placing, position)
        ("mask_placing", np.int32),
        ("mask_wait_ns", np.int32),  # for that stamp, on a GPU
    ]
)
SAMPLING_WORDS = SAMPLING_ROW.itemsize // 4
NOT_FINITE, LATE = -1, -2  # in place of a sampled token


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
    """Its fields mean something only to the back end that made them."""

    words: Ints = np.zeros(0, np.int32)
    kernels: int = 0  # a bit for each kernel that has work
    waves: tuple[tuple[int, int], ...] = ()  # further launches: each one's first word and kernels


class DraftRows(NamedTuple):
    """Rows that attend up to `last_keys`, less the number of their drafts that were rejected.

    Each sequence has as many, back to back. Their last keys are all one, or else consecutive.
    """

    slots: Ints
    last_keys: Ints
    settled: Ints  # keys that the row sees in any case, and that no draft writes


class MovablePlan(NamedTuple):
    """The device lowers some words of the plan by the rejected drafts of their rows.

    A word stops at its floor, so a rare row may see a few stale keys. That only costs a draft.
    """

    plan: AttentionPlan
    indices: Ints  # of those words
    rows: Ints
    floors: Ints


class StepShape(NamedTuple):
    """What a graph can run: a step of no more rows, that needs no other attention kernel."""

    rows: int
    kernels: int = 0
    selects: bool = False  # whether only some of its rows go on to logits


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
    attention_waves: tuple[tuple[int, int], ...] = ()

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As the bindings take them."""
        return self.positions, self.slots, self.cache_rows, self.block_tables


class Norm(NamedTuple):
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


class Pointwise(IntEnum):
    """An activation with no gate. csrc/shared.h has the same numbers."""

    IDENTITY = 0
    GELU = 1
    GELU_TANH = 2
    TANH = 3
    SQUARED_RELU = 4


class Heads(NamedTuple):
    """What happens to the q, k and v heads between their projection and attention.

    RoPE rotates neighbouring values, so the rows of q and k are interleaved at load. A cos/sin
    cache may hold a factor too, which is how a model sets the scale of its scores.
    """

    query_cos_sin: Tensor  # [positions, head size / 2, 2] float32 cosine and sine
    key_cos_sin: Tensor | None  # None: the projection has only queries, and no KV is written
    bias: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Experts:
    """MLPs of width W, which is padded with zeros to a multiple of 64."""

    router: Weight  # [count, padded with zeros to a multiple of 64, H]; always PLAIN
    gate_up: Weight  # [count * 2W, H] expert after expert; a row of gate, then one of up
    down: Weight  # [count * H, W]
    count: int
    chosen: int  # by each row
    renormalizes: bool  # whether the chosen weights add up to 1
    activation: Activation | Pointwise = SILU  # with the second, `gate_up` has no gate rows
    gains: Tensor | None = None  # [count] float32, on each expert's weight after the softmax
    # [count] float32. With it, weights are sigmoids, and the largest sigmoid + bias is chosen.
    score_bias: Tensor | None = None


class LogitsProcessors(NamedTuple):
    """What penalties, biases and grammar masks read. Every tensor is int32."""

    histories: Tensor  # [slots, positions] the tokens of each sequence that has penalties
    biases: Tensor  # [slots, any, 2] a token, and the bits of the float32 to add to its logit
    # In host memory, where another process writes a row's mask and then its stamp.
    stamps: Tensor  # [mask rows, 2]
    masks: Tensor  # [mask rows, a multiple of 4] bit t % 32 of word t // 32 allows token t


class LogProbabilities(NamedTuple):
    chosen: Tensor  # [rows] float32
    top_ids: Tensor  # [rows, count] int32, likeliest first, ties by lowest ID
    top_values: Tensor  # [rows, count] float32


def count_up(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, back to back."""
    offsets = (starts - lengths.cumsum(dtype=np.int32) + lengths).repeat(lengths)
    counted: Ints = offsets + np.arange(len(offsets), dtype=np.int32)
    return counted
