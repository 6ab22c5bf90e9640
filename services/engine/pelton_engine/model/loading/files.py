"""Finds and maps a checkpoint's safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pelton_common.checkpoint import check_file
from pelton_common.errors import CheckpointError
from pelton_engine.model.config.settings import Settings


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
        return [*_extra_files(single, index), single]  # last, so that its tensors win
    if index.exists():
        return _shards(index)
    for pattern in ("pytorch_model*.bin", "*.pt", "*.pth"):
        for pickle in folder.glob(pattern):
            raise CheckpointError(
                f"{pickle} is a pickle, which can run code when loaded; convert it to safetensors"
            )
    missing = index if any(folder.glob("model-*.safetensors")) else single
    raise CheckpointError(f"{missing} is missing; download the checkpoint again")


def _shards(index: Path) -> list[Path]:
    names = Settings.read(index).section("weight_map").values.values()
    return [index.parent / name for name in sorted(set(map(str, names)))]


def _extra_files(single: Path, index: Path) -> list[Path]:
    """AutoRound adds a file for the MTP head. An index that omits `single` is a stale copy."""
    try:
        shards = _shards(index)
    except CheckpointError:
        return []
    if single not in shards:
        return []
    return [path for path in shards if path != single and path.exists()]


def open_weights(path: Path) -> Any:
    check_file(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None
