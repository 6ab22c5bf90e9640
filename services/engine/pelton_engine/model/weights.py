"""Brings parameters to the device, in the layout that the ops take."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pelton_engine.model.parameters import ROWS, WIDTH_MULTIPLE, Cut, Pairing, Piece
from pelton_engine.model.source import WeightSource
from pelton_engine.model.spec import Gelu, Mixture, Swish
from pelton_kernels.ops import Ops
from pelton_kernels.types import Activation, Experts, Norm
from pelton_kernels.weights import Format, Weight


@dataclass(frozen=True, slots=True)
class Loader:
    """Each method takes a key of the source's table."""

    source: WeightSource
    ops: Ops
    device: torch.device
    dtype: torch.dtype
    format: Format = Format.PLAIN  # of every matrix but a router

    def matrix(self, key: str, bias: Tensor | None = None) -> Weight:
        return self.ops.pack(Weight(self.tensor(key), bias=bias).rounded_to(self.format))

    def biased_matrix(self, key: str) -> Weight:
        return self.matrix(key, self.bias(key))

    def experts(self, index: int, mixture: Mixture) -> Experts:
        whole_tiles = Cut(ROWS, WIDTH_MULTIPLE)
        router = self.tensor(f"{index}.router")
        height, bias = whole_tiles.share(mixture.count), self.bias(f"{index}.router")
        bias = None if bias is None else fill_up(bias, whole_tiles, height)
        return Experts(
            self.ops.pack(Weight(fill_up(router, whole_tiles, height), bias=bias)),
            self.biased_matrix(f"{index}.experts.gate_up"),
            self.biased_matrix(f"{index}.experts.down"),
            mixture.count,
            mixture.chosen,
            mixture.renormalizes,
            activation_of(mixture.gating),
            self.floats(f"{index}.experts.gains") if mixture.gains else None,
        )

    def bias(self, key: str) -> Tensor | None:
        """Experts' biases follow one another."""
        has_bias = f"{key}_bias" in self.source.table
        return self.tensor(f"{key}_bias").flatten().clone() if has_bias else None

    def floats(self, key: str) -> Tensor:
        """A few values, which stay in float32."""
        return replace(self, dtype=torch.float32).tensor(key).clone()

    def norm(self, key: str, eps: float, gain: float = 1.0) -> Norm:
        if offset := self.source.spec.norm_offset:  # 16 bits would lose most of a small weight
            return Norm(self.floats(key) + offset, eps, gain)
        return Norm(self.tensor(key).clone(), eps, gain)

    def tensor(self, key: str) -> Tensor:
        """Experts' rows follow one another. On a CPU it may be a view of a file."""
        pieces, alternate = self.source.table[key]
        parts, axis = [self._read(piece) for piece in pieces], pieces[0].row_axis
        if len(parts) == 1:
            return parts[0].flatten(0, axis).contiguous()
        return torch.stack(parts, axis + 1).flatten(0, axis + 1) if alternate else torch.cat(parts)

    def _read(self, piece: Piece) -> Tensor:
        values = self.source.read(piece, self.device).to(self.device).to(self.dtype)
        if piece.cut:
            values = fill_up(values, piece.cut, piece.cut.share(values.shape[piece.cut.axis]))
        return _pair_up(values, piece.pairing) if piece.pairing else values


def activation_of(gating: Swish | Gelu) -> Activation:
    if isinstance(gating, Swish):
        return Activation(gating.slope, 0.0, gating.limit, gating.up_shift)
    slope = math.sqrt(8 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2x)
    return Activation(slope, 0.044715 * slope)


def fill_up(values: Tensor, cut: Cut, length: int) -> Tensor:
    if missing := length - values.shape[cut.axis]:
        later_axes = values.dim() - 1 - cut.axis
        return torch.nn.functional.pad(values, (*[0, 0] * later_axes, 0, missing))
    return values


def _pair_up(rows: Tensor, pairing: Pairing) -> Tensor:
    order = torch.arange(pairing.head_size, device=rows.device)
    order[: pairing.turned] = order[: pairing.turned].view(2, -1).T.flatten()
    return rows.reshape(-1, pairing.head_size, *rows.shape[1:])[:, order].flatten(0, 1)
