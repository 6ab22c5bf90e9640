"""A checkpoint's tensors, checked against its config before anything is allocated."""

from dataclasses import replace
from pathlib import Path

import torch

from pelton_common.errors import CheckpointError
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.files import Reader, Stored, Turned, open_weights, weight_files
from pelton_engine.model.loading.kv_scales import is_kv_scale, with_kv_scales
from pelton_engine.model.loading.parameters import (
    Piece,
    Table,
    is_turned,
    list_parameters,
    stored_shapes,
)
from pelton_engine.model.loading.quant import WHAT_LOADS, read_quantization
from pelton_engine.model.loading.quant.matrices import QuantizedMatrices
from pelton_engine.model.loading.quant.scheme import FLOATS, Shape, module_of
from pelton_engine.model.loading.quant.tensor import QuantizedTensor, note_dequantized
from pelton_engine.model.spec import ModelSpec

_MISMATCH_CURE = "check that both belong to the same model"


class Checkpoint:
    """The safetensors files of one folder, of which about one layer is in memory at a time."""

    def __init__(
        self, folder: Path, spec: ModelSpec | None = None, table: Table | None = None
    ) -> None:
        """A drafter or a tower brings its own `spec` and `table`."""
        self.folder = folder
        self.spec = spec or read_spec(folder)
        self.quantization = read_quantization(folder)
        self.notes: list[str] = []
        self._read = Reader(self.spec.stored_parameters // len(self.spec.layers))
        self._stored = self._find_tensors()
        self._find_experts_apart()
        self.table = table or list_parameters(self.spec)
        self._kv_scales = {name: each for name, each in self._stored.items() if is_kv_scale(name)}
        shapes = stored_shapes(self.table, self._stored)
        self._turn_experts(shapes)
        self._quantized = QuantizedMatrices(self._read)
        if self.quantization:
            pieces = (piece for row in self.table.values() for piece in row.pieces)
            upright = {piece.name: piece.stored_shape for piece in pieces if piece.transposed}
            self._quantized.take_from(self._stored, shapes, upright, self.quantization)
        self._check_dtypes(shapes)
        if self.spec.tied_embeddings:
            self._tie()
        self._check_shapes(shapes)
        used = shapes.keys() | self._kv_scales.keys()
        if unused := [each.name for name, each in self._stored.items() if name not in used]:
            others = f" and {len(unused) - 1:,} more" if unused[1:] else ""
            self.notes.append(f"skipped {unused[0]}{others}, for which config.json has no use")
        if (adapter := folder / "adapter_model.safetensors").exists():
            self.notes.append(f"{adapter} is not applied; give its folder with --lora to use it")

    def use_kv_scales(self) -> None:
        """For a cache in FP8, if the checkpoint has any."""
        if self._kv_scales:
            self.spec = with_kv_scales(self.spec, self._kv_scales, self._read)
            self.table = list_parameters(self.spec)

    def read(self, piece: Piece, device: torch.device) -> torch.Tensor | QuantizedTensor:
        """A plain tensor is a view of the mapped file, unless experts have to be stacked."""
        if not self._has(piece.name):
            return self._stack(piece.names_apart(), device)
        whole = self._whole(piece.name, device)
        if piece.transposed and isinstance(whole, torch.Tensor):
            whole = whole.mT
        if not piece.stored_shape and isinstance(whole, torch.Tensor):
            whole = whole[None]
        return whole.narrow(piece.row_axis, piece.rows.start, len(piece.rows))

    def plain_tensor(self, name: str) -> torch.Tensor | None:
        return self._read(self._stored[name]) if name in self._stored else None

    def _has(self, name: str) -> bool:
        return name in self._stored or name in self._quantized.found

    def _whole(self, name: str, device: torch.device) -> torch.Tensor | QuantizedTensor:
        if name in self._stored:
            return self._read(self._stored[name])
        return self._quantized.read(name, device)

    def _stack(self, names: list[str], device: torch.device) -> torch.Tensor | QuantizedTensor:
        """Experts that no one format holds are dequantized."""
        if quantized := self._quantized.stack(names, device):
            return quantized
        if any(name in self._quantized.found for name in names):
            note_dequantized(self.notes, names[0])
        experts = (self._whole(name, device).to(device) for name in names)
        return torch.stack(
            [e.dequantized(torch.float32) if isinstance(e, QuantizedTensor) else e for e in experts]
        )

    def _find_tensors(self) -> dict[str, Stored]:
        """Those that the spec needs, by the names of the table."""
        found = {}
        for path in weight_files(self.folder):
            file = open_weights(path)
            for stored_name in file.keys():  # noqa: SIM118 - it is no dict
                if name := table_name(stored_name, self.spec):
                    header = file.get_slice(stored_name)
                    shape = tuple(header.get_shape())
                    found[name] = Stored(path, stored_name, header.get_dtype(), shape)
        return found

    def _find_experts_apart(self) -> None:
        """A tool that splits gpt-oss's stacks makes plain linear modules, with outputs first."""
        names = self.spec.names.moe
        first_expert = f".{names.expert.format(0)}."
        if names.inputs_first and any(first_expert in name for name in self._stored):
            self.spec = self.spec.with_names(moe=replace(names, inputs_first=False))

    def _turn_experts(self, shapes: dict[str, Shape]) -> None:
        """Their scales are turned with them."""
        turned = tuple(
            n for n, each in self._stored.items() if is_turned(each.shape, shapes.get(n))
        )
        for name, (*place, shape) in self._stored.items():
            if name.startswith(turned) and len(shape) == 3:
                self._stored[name] = Turned._make([*place, (shape[0], shape[2], shape[1])])

    def _tie(self) -> None:
        """As in transformers, either will do, and a head that differs outranks the config."""
        names = [self.table[key].pieces[0].name for key in ("embedding", "head")]
        stored = [self._stored[name] for name in names if name in self._stored]
        quantized = [self._quantized.found[name] for name in names if name in self._quantized.found]
        if len(quantized) == 1 and not stored:
            self._quantized.found |= dict.fromkeys(names, quantized[0])
        elif quantized:
            self.spec = replace(self.spec, tied_embeddings=False)
        elif len(stored) == 1:
            self._stored |= dict.fromkeys(names, stored[0])
        elif stored and not self._read(stored[0]).equal(self._read(stored[1])):
            self.spec = replace(self.spec, tied_embeddings=False)

    def _check_dtypes(self, shapes: dict[str, Shape]) -> None:
        """Of the tensors that are used, and of those that may stand for one that is missing."""
        lacking = tuple(module_of(name) for name in shapes if not self._has(name))
        for key, (path, name, dtype, _) in self._stored.items():
            if dtype not in FLOATS and (key in shapes or key.startswith(lacking)):
                why = "config.json has no quantization_config"
                if self.quantization:
                    why = f"is no part of a matrix in {self.quantization.method}, with its scales"
                raise CheckpointError(
                    f"{path}: {name} is pre-quantized to {dtype}, but {why}; {WHAT_LOADS}"
                )

    def _check_shapes(self, shapes: dict[str, Shape]) -> None:
        for name in shapes:
            if not self._has(name):
                raise CheckpointError(
                    f"{self.folder}: the weights lack {name}, which config.json calls for; "
                    f"{_MISMATCH_CURE}"
                )
        for name, (path, stored_name, _, shape) in self._stored.items():
            if shape != shapes.get(name, shape):
                raise CheckpointError(
                    f"{path}: {stored_name} has shape {shape}, but config.json calls for "
                    f"{shapes[name]}; {_MISMATCH_CURE}"
                )


def table_name(stored_name: str, spec: ModelSpec) -> str | None:
    """None for a tensor that is not needed, such as older checkpoints' RoPE frequencies."""
    if stored_name.startswith(spec.names.towers) or stored_name.endswith("rotary_emb.inv_freq"):
        return None
    for spelling, meaning in spec.names.respelt:
        stored_name = stored_name.replace(spelling, meaning)
    is_read = stored_name.startswith(spec.names.roots)
    return stored_name if is_read and not stored_name.startswith(spec.names.unused) else None
