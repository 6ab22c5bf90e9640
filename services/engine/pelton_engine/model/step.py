"""What the decoder is given for one step."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pelton_kernels.types import Batch


class Wanted(NamedTuple):
    """The rows that need logits, where they are not all of a step's."""

    indices: Tensor
    batch: Batch


class StepInputs(NamedTuple):
    tokens: Tensor  # a negative one stands for its slot's entry in `last_tokens`
    last_tokens: Tensor
    batch: Batch
    kv: Sequence[Tensor]  # a pool per layer
    wanted: Wanted | None = None

    @property
    def last_batch(self) -> Batch:
        """Of the rows that go on past the last layer's KV."""
        return self.wanted.batch if self.wanted else self.batch
