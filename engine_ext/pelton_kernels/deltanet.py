"""The sizes and weights of a gated DeltaNet."""

from typing import NamedTuple

import torch
from torch import Tensor

from pelton_kernels.types import Norm

HEAD_SCALARS = 4  # in an update: the decay, the strength, and room for k · q


class DeltaSizes(NamedTuple):
    """Each key head serves `value_heads / key_heads` consecutive value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: q, k and v."""
        return 2 * self.keys + self.values

    @property
    def matrices(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size

    @property
    def update_floats(self) -> int:
        """What one position does to a state: k, v or its correction, and the scalars."""
        return self.keys + self.values + HEAD_SCALARS * self.value_heads

    def update(self, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return self.update_floats, torch.float32


class DeltaRule(NamedTuple):
    """Every tensor is float32."""

    sizes: DeltaSizes
    filters: Tensor  # [channels, 1, taps]; the last tap is for the row's own position
    decay_logs: Tensor  # [value heads]
    step_bias: Tensor  # [value heads]
    norm: Norm  # over each head of the result
