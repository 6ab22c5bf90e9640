"""peft saves whole tensors of the base beside an adapter, and often they are unchanged."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from pelton_common.errors import CheckpointError
from pelton_engine.lora.config import MERGE_CURE
from pelton_engine.model.loading.checkpoint import Checkpoint

_VALUES_AT_ONCE = 2**24


def check_copies(path: Path, copies: Mapping[str, Tensor], base_folder: Path) -> None:
    """Compares them with the checkpoint's files, since the weights on the device are packed."""
    try:
        base = Checkpoint(base_folder)
    except CheckpointError as error:
        raise CheckpointError(
            f"{path} holds a copy of {next(iter(copies))}, and the base's cannot be read: {error}"
        ) from None
    for name, copy in copies.items():
        original = base.plain_tensor(name)
        if original is not None and copy.dim() == 2 and len(copy) > len(original):
            raise CheckpointError(
                f"{path}: tokens were added for training, so {name} has {len(copy):,} rows, and "
                f"the base's {len(original):,}; {MERGE_CURE}"
            )
        if original is None or not _is_copy(copy, original):
            raise CheckpointError(
                f"{path}: {name} differs from the base's, as it does when modules_to_save or bias "
                f"has it trained; train without that, or {MERGE_CURE}"
            )


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """A trainer may load the base in another dtype, or drop an embedding's spare rows."""
    if copy.dim() == original.dim() == 2:
        original = original[: len(copy)]
    ours, theirs = copy.flatten(), original.flatten()
    runs = (slice(first, first + _VALUES_AT_ONCE) for first in range(0, len(ours), _VALUES_AT_ONCE))
    return copy.shape == original.shape and all(ours[r].equal(theirs[r].to(ours)) for r in runs)
