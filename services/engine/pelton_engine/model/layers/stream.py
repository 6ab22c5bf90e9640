"""The residual stream, which each part of a layer reads a norm of and adds its result to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from pelton_engine.model.step import FULL, GroupInputs, Selection, StepInputs
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Norm


class PostNorm(NamedTuple):
    """A part's result joins the stream as (values + norm(result)) * scale."""

    norm: Norm | None = None
    scale: Tensor | None = None


@dataclass(slots=True)
class Stream:
    """It is `values + pending`. The add waits for the next norm, whose kernel does both."""

    ops: Ops
    values: Tensor
    groups: GroupInputs  # of these rows
    pending: Tensor | None = None
    post_norm: PostNorm | None = None  # of what is pending
    mixed: Tensor | None = None  # what a mixer's first part leaves for its second
    per_layer: tuple[Tensor, ...] = ()  # the per-layer embeddings

    @property
    def batch(self) -> Batch:
        batch: Batch = self.groups[FULL]
        return batch

    def add(self, result: Tensor | None, post_norm: PostNorm | None = None) -> None:
        """None stands for a result that its kernel has added already."""
        self.pending, self.post_norm = result, post_norm

    def normed(self, norm: Norm | None) -> Tensor:
        pending, post_norm = self.pending, self.post_norm or ()
        self.add(None)
        return self.ops.add_rms_norm(self.values, pending, norm, *post_norm)

    def settled(self) -> Tensor:
        return self.values if self.pending is None else self.normed(None)

    def operand(self, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """For a GEMM that may fuse its norm: x, and the norm unless x has had it."""
        return (self.values, norm) if self.pending is None else (self.normed(norm), None)

    def take_mixed(self) -> Tensor:
        mixed, self.mixed = self.mixed, None
        assert mixed is not None
        return mixed

    def select(self, rows: Selection) -> "Stream":
        def of(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, rows.indices)

        return replace(
            self,
            values=of(self.values),
            groups=rows.groups,
            pending=None if self.pending is None else of(self.pending),
            mixed=None if self.mixed is None else of(self.mixed),
            per_layer=tuple(map(of, self.per_layer)),
        )


class Part(ABC):
    needs_every_row = False  # as one that writes to the cache does

    @abstractmethod
    def __call__(self, stream: Stream, step: StepInputs) -> None: ...


class HiddenStates(Part):
    """Copies the stream out: of every row, or of those that are left by then."""

    def __init__(self, out: Tensor, scale: float, of_every_row: bool) -> None:
        self._out, self._scale, self.needs_every_row = out, scale, of_every_row

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        stream.ops.copy_rows(stream.settled(), self._out[: len(stream.values)], self._scale)
