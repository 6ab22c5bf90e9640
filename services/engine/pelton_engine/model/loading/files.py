"""Finds and maps a checkpoint's safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pelton_common.checkpoint import check_file, list_extra_files, list_shards
from pelton_common.errors import CheckpointError


class Stored(NamedTuple):
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]


class Turned(Stored):
    """The file has its last two axes the other way round."""


class Reader:
    """Maps the files afresh every so many values, since a mapping keeps every page it has read."""

    def __init__(self, most_values: int) -> None:
        self._most_values = most_values
        self._values = 0
        self._files: dict[Path, Any] = {}

    def __call__(self, stored: Stored) -> torch.Tensor:
        if self._values > self._most_values:
            self._files, self._values = {}, 0
        if stored.path not in self._files:
            self._files[stored.path] = open_weights(stored.path)
        tensor: torch.Tensor = self._files[stored.path].get_tensor(stored.name)
        self._values += tensor.numel()
        return tensor.mT if isinstance(stored, Turned) else tensor


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        extras = (folder / name for name in list_extra_files(index))
        return [*filter(Path.exists, extras), single]  # last, so that its tensors win
    if index.exists():
        return [folder / name for name in list_shards(index)]
    for pattern in ("pytorch_model*.bin", "*.pt", "*.pth"):
        for pickle in folder.glob(pattern):
            raise CheckpointError(
                f"{pickle} is a pickle, which can run code when loaded; convert it to safetensors"
            )
    missing = index if any(folder.glob("model-*.safetensors")) else single
    raise CheckpointError(f"{missing} is missing; download the checkpoint again")


def open_weights(path: Path) -> Any:
    check_file(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None
