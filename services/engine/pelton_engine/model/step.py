"""What the decoder is given for one step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pelton_kernels.types import Batch

WINDOWS = "windows"  # the group whose input is the batch of the layers with a sliding window
STATES = "states"  # and that whose input is the work of the recurrent layers


class Wanted(NamedTuple):
    """The rows that need logits, where they are not all of a step's."""

    indices: Tensor
    batch: Batch
    groups: Mapping[str, Any]


class StepInputs(NamedTuple):
    tokens: Tensor  # a negative one stands for its slot's entry in `last_tokens`
    last_tokens: Tensor
    batch: Batch
    groups: Mapping[str, Any]  # by name: the inputs of each cache group beside the full pages
    kv: Sequence[Any]  # per layer: its pool of pages, or what its cache group keeps instead
    wanted: Wanted | None = None

    @property
    def last_batch(self) -> Batch:
        """Of the rows that go on past the last layer's KV."""
        return self.wanted.batch if self.wanted else self.batch
