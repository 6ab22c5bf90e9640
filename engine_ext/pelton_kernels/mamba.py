"""The sizes and weights of a Mamba-2 layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from pelton_kernels.types import Norm

_STEPS_MULTIPLE = 8  # so that updates start at multiples of 16 bytes


class MambaSizes(NamedTuple):
    """Each group's B and C serve `heads / groups` consecutive heads."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int  # of the convolution

    @property
    def values(self) -> int:
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        """Of B, and of C."""
        return self.groups * self.state_size

    @property
    def channels(self) -> int:
        """Of the convolution: x, B and C."""
        return self.values + 2 * self.keys

    @property
    def matrices(self) -> tuple[int, int, int]:
        return self.heads, self.state_size, self.head_size

    @property
    def update_width(self) -> int:
        """The convolution's results, and each head's dt as it was projected."""
        return self.channels + -(-self.heads // _STEPS_MULTIPLE) * _STEPS_MULTIPLE

    def update(self, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return self.update_width, dtype


class MambaRule(NamedTuple):
    """Every tensor is float32."""

    sizes: MambaSizes
    filters: Tensor  # [channels, 1, taps]; the last tap is for the row's own position
    filter_bias: Tensor | None  # [channels]
    decay_logs: Tensor  # [heads] A_log
    step_bias: Tensor  # [heads] dt_bias
    skips: Tensor  # [heads] D
    norm: Norm | None  # [values], over each group's share of them
