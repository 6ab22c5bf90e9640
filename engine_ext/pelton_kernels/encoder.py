"""The ops of a bidirectional encoder, and their arguments. An item is one text or image."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pelton_kernels.types import Ints, Norm


class LayerNorm(NamedTuple):
    weight: Tensor  # both in the dtype of the activations
    bias: Tensor
    eps: float


class HeadNorms(NamedTuple):
    query: Norm
    key: Norm
    value: Norm


class EncoderOps(Protocol):
    def add_layer_norm(
        self, residual: Tensor, pending: Tensor | None, norm: LayerNorm, keeps_sum: bool = True
    ) -> Tensor:
        """The norm of residual + pending. A sum that is kept is first rounded into `residual`."""

    def rotate_heads(self, qkv: Tensor, cos_sin: Tensor, norms: HeadNorms | None = None) -> None:
        """Norm each head, and rotate the neighbouring values of q and k, in place.

        `qkv` is [rows, 3, heads, head size]. `cos_sin` is float32, [rows, head size / 2, 2].
        """

    def plan_items(self, lengths: Ints, heads: int, head_size: int) -> Ints:
        """Divide attention into work, on the host, for items that lie back to back from row 0.

        Zeros may follow a plan. No plan is longer than that for as many rows of one item each.
        """

    def encoder_attention(self, qkv: Tensor, items: Tensor, scale: float) -> Tensor:
        """Each row attends to all the rows of its item: [rows, heads * head size].

        `items` is a plan, on the device. Rows past the last item may hold anything, and get it.
        """

    def mean_rows(self, x: Tensor, first_rows: Tensor, last_rows: Tensor) -> Tensor:
        """In float32: the mean of each range of rows, whose two ends are int32 and included."""

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...
