"""What the decoder is given for one step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The cache groups' names. The input of the first two is a `Batch`, and of the last a `StateWork`.
FULL, WINDOWS, STATES = "full", "windows", "states"
ROPE = "rope"  # each row's line of the cos/sin cache, if that is not always its position

GroupInputs = Mapping[str, Any]  # for some rows, by the group's name


class Selection(NamedTuple):
    """Some of a step's rows."""

    indices: Tensor
    groups: GroupInputs


class ImageFeatures(NamedTuple):
    """For each row of a step, and maybe more. They stay in place, so a graph can read them."""

    is_image: Tensor  # [rows, 1]
    values: Tensor  # an image's embeddings, and beside them what is added after the first layers


class StepInputs(NamedTuple):
    tokens: Tensor  # a negative t stands for `pending[~t]`
    pending: Tensor
    groups: GroupInputs
    kv: Sequence[Any]  # per layer: its pool of pages, or what its cache group keeps instead
    logits_rows: Selection | None = None  # None: every row needs logits
    images: ImageFeatures | None = None


def resolve_tokens(tokens: Tensor, pending: Tensor) -> Tensor:
    """The tokens that `begin_step` would look up."""
    return torch.where(tokens < 0, pending[(~tokens).clamp(min=0)], tokens).clamp(min=0)
