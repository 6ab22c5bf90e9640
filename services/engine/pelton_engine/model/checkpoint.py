"""A checkpoint's tensors, checked against its config before anything is allocated."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pelton_common.checkpoint import check_file
from pelton_common.errors import CheckpointError
from pelton_engine.model.families import read_spec
from pelton_engine.model.parameters import Piece, list_parameters, stored_shapes
from pelton_engine.model.settings import Settings

STORED_DTYPES = ("BF16", "F16", "F32")
_MISMATCH_CURE = "check that both belong to the same model"
_ORIGINAL_CURE = "use the model's bf16, fp16 or fp32 original"


class _Stored(NamedTuple):
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]


class _Reader:
    """Maps the files afresh every so many values, since a mapping keeps every page it has read."""

    def __init__(self, most_values: int) -> None:
        self._most_values = most_values
        self._values = 0
        self._files: dict[Path, Any] = {}

    def __call__(self, stored: _Stored) -> torch.Tensor:
        if self._values > self._most_values:
            self._files, self._values = {}, 0
        if stored.path not in self._files:
            self._files[stored.path] = _open(stored.path)
        tensor: torch.Tensor = self._files[stored.path].get_tensor(stored.name)
        self._values += tensor.numel()
        return tensor


class Checkpoint:
    """The safetensors files of one folder, of which about one layer is in memory at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = read_spec(folder)
        self.notes: list[str] = []
        self._read = _Reader(self.spec.stored_parameters // len(self.spec.layers))
        self._stored = self._find_tensors()
        self._check_dtypes()
        self.table = list_parameters(self.spec)
        if self.spec.tied_embeddings:
            self._tie()
        self._check_shapes()
        if (adapter := folder / "adapter_model.safetensors").exists():
            self.notes.append(f"{adapter} is not applied; merge it into the weights to use it")

    def read(self, piece: Piece, device: torch.device) -> torch.Tensor:
        """A view of the mapped file, unless experts have to be stacked."""
        if piece.name not in self._stored:
            experts = (self._read(self._stored[name]) for name in piece.names_apart())
            return torch.stack([matrix.to(device) for matrix in experts])
        stored = self._read(self._stored[piece.name])
        return stored.narrow(piece.row_axis, piece.rows.start, len(piece.rows))

    def _find_tensors(self) -> dict[str, _Stored]:
        """Those that text needs, by the names of the table."""
        found, skipped = {}, set[str]()
        for path in _weight_files(self.folder):
            file = _open(path)
            for stored_name in file.keys():  # noqa: SIM118 - it is no dict
                towers = [t for t in self.spec.names.towers if stored_name.startswith(t)]
                skipped.update(tower.rstrip(".") for tower in towers)
                name = stored_name
                for spelling, meaning in self.spec.names.respelt:
                    name = name.replace(spelling, meaning)
                # Older checkpoints store RoPE's frequencies, which are constants.
                if not towers and not name.endswith("rotary_emb.inv_freq"):
                    header = file.get_slice(stored_name)
                    shape = tuple(header.get_shape())
                    found[name] = _Stored(path, stored_name, header.get_dtype(), shape)
        if skipped:
            self.notes.append(f"only text is served: skipped {', '.join(sorted(skipped))}")
        return found

    def _tie(self) -> None:
        """As in transformers, either will do, and a head that differs outranks the config."""
        names = [self.table[key].pieces[0].name for key in ("embedding", "head")]
        stored = [self._stored[name] for name in names if name in self._stored]
        if len(stored) == 1:
            self._stored |= dict.fromkeys(names, stored[0])
        elif stored and not self._read(stored[0]).equal(self._read(stored[1])):
            self.spec = replace(self.spec, tied_embeddings=False)

    def _check_dtypes(self) -> None:
        for path, name, dtype, _ in self._stored.values():
            if dtype not in STORED_DTYPES:
                raise CheckpointError(
                    f"{path}: {name} is pre-quantized to {dtype}; {_ORIGINAL_CURE}"
                )
        refuse_quantized(self.folder, "no tensor is, so delete that key")

    def _check_shapes(self) -> None:
        stacks = (p.name for row in self.table.values() for p in row.pieces if p.apart)
        shapes = stored_shapes(self.table, apart=self._stored.keys().isdisjoint(stacks))
        for name in shapes:
            if name not in self._stored:
                raise CheckpointError(
                    f"{self.folder}: the weights lack {name}, which config.json calls for; "
                    f"{_MISMATCH_CURE}"
                )
        for name, (path, stored_name, _, shape) in self._stored.items():
            if shape != shapes.get(name):
                raise CheckpointError(
                    f"{path}: {stored_name} has shape {shape}, but config.json calls for "
                    f"{shapes.get(name, 'no such tensor')}; {_MISMATCH_CURE}"
                )


def refuse_quantized(folder: Path, cure: str) -> None:
    config = Settings.read(folder / "config.json")
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise config.error(f"{key} says that the checkpoint is pre-quantized; {cure}")


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = Settings.read(index).section("weight_map").values.values()
        return [folder / name for name in sorted(set(map(str, shards)))]
    for pattern in ("pytorch_model*.bin", "*.pt", "*.pth"):
        for pickle in folder.glob(pattern):
            raise CheckpointError(
                f"{pickle} is a pickle, which can run code when loaded; convert it to safetensors"
            )
    missing = index if any(folder.glob("model-*.safetensors")) else single
    raise CheckpointError(f"{missing} is missing; download the checkpoint again")


def _open(path: Path) -> Any:
    check_file(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None
