"""New weights for a running model, checked whole before any of them is written."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch
from torch import Tensor

from pelton_common.errors import CheckpointError
from pelton_engine.model.families import read_spec
from pelton_engine.model.loading.checkpoint import table_name
from pelton_engine.model.loading.files import open_weights, weight_files
from pelton_engine.model.loading.parameters import Piece, Table, is_turned, stored_shapes
from pelton_engine.model.loading.quant.scheme import Quantization, Shape
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.spec import ModelSpec

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(slots=True)
class TensorSource:
    """Tensors that are in memory, by the names of the table."""

    folder: Path
    spec: ModelSpec
    table: Table
    tensors: Mapping[str, Tensor]
    notes: list[str] = field(default_factory=list)
    quantization: Quantization | None = None
    on_read: Callable[[], None] = lambda: None

    def read(self, piece: Piece, device: torch.device) -> Tensor:
        self.on_read()
        if piece.name not in self.tensors:
            return torch.stack([self.tensors[name].to(device) for name in piece.names_apart()])
        stored = self.tensors[piece.name].mT if piece.transposed else self.tensors[piece.name]
        stored = stored if piece.stored_shape else stored[None]
        return stored.narrow(piece.row_axis, piece.rows.start, len(piece.rows))


def outline(source: WeightSource) -> TensorSource:
    """With no tensors, so that it keeps no file open."""
    return TensorSource(source.folder, source.spec, source.table, {}, [], source.quantization)


def open_update(
    model: WeightSource,
    weights: str | Mapping[str, Tensor],
    on_read: Callable[[], None] = lambda: None,
) -> WeightSource:
    """From a folder, or from tensors. Raises CheckpointError unless all of it fits `model`."""
    if model.quantization:
        raise CheckpointError(
            "the running model is pre-quantized, and takes no update in place; restart it on the "
            "new checkpoint"
        )
    if isinstance(weights, str) and (Path(weights) / "config.json").exists():
        _check_same_model(model.spec, Path(weights))
    origin, tensors = _gather(model, weights)
    ends = [model.table[key].pieces[0].name for key in ("embedding", "head")]
    if model.spec.tied_embeddings and len(present := tensors.keys() & ends) == 1:
        tensors |= dict.fromkeys(ends, tensors[present.pop()])
    source = _checked(model, tensors, origin, on_read)
    embedding, head = (tensors[name] for name in ends)
    if model.spec.tied_embeddings and not (
        head is embedding or embedding.equal(head.to(embedding))
    ):
        raise CheckpointError(
            f"{origin}: {ends[1]} differs from {ends[0]}, but the running model ties the two"
        )
    return source


def open_tower_update(
    tower: WeightSource, weights: str | Mapping[str, Tensor], on_read: Callable[[], None]
) -> WeightSource | None:
    """None if the update has no tensor of the tower, which then stays as it is."""
    origin, tensors = _gather(tower, weights)
    return _checked(tower, tensors, origin, on_read) if tensors else None


def _check_same_model(running: ModelSpec, folder: Path) -> None:
    """Whether the head is tied shows in the tensors."""
    new = read_spec(folder).within(running.positions)
    for name in (each.name for each in fields(running) if each.name != "tied_embeddings"):
        if getattr(running, name) != getattr(new, name):
            raise CheckpointError(
                f"{folder / 'config.json'} differs from the running model's in its "
                f"{name.replace('_', ' ')}; another model needs a restart"
            )


def _gather(
    model: WeightSource, weights: str | Mapping[str, Tensor]
) -> tuple[str, dict[str, Tensor]]:
    """What errors call the update, and the tensors that `model` reads, by the table's names."""
    origin, tensors = "the update", {}
    if isinstance(weights, str):
        origin, files = weights, map(open_weights, weight_files(Path(weights)))
        weights = {name: file.get_tensor(name) for file in files for name in file.keys()}  # noqa: SIM118
    for spelt, tensor in weights.items():
        bare = ".".join(part for part in str(spelt).split(".") if part not in _WRAPPERS)
        if name := table_name(bare, model.spec):
            tensors[name] = _plain(tensor, f"{origin}: {spelt}")
    return origin, tensors


def _checked(
    model: WeightSource, tensors: Mapping[str, Tensor], origin: str, on_read: Callable[[], None]
) -> TensorSource:
    shapes = stored_shapes(model.table, tensors)
    tensors = {n: t.mT if is_turned(t.shape, shapes.get(n)) else t for n, t in tensors.items()}
    _check_shapes(shapes, tensors, origin)
    _check_finite(tensors, origin, on_read)
    return TensorSource(model.folder, model.spec, model.table, tensors, on_read=on_read)


def _plain(tensor: object, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise CheckpointError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    tensor = tensor.detach()
    if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
        raise CheckpointError(f"{name} does not hold its own values; gather it into a plain tensor")
    if tensor.dtype not in FLOATS:
        raise CheckpointError(f"{name} is {tensor.dtype}, but must be bf16, fp16 or fp32")
    return tensor


def _check_shapes(shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor], origin: str) -> None:
    for name, tensor in tensors.items():
        if name not in shapes:
            raise CheckpointError(f"{origin}: the running model has no {name}")
        if tensor.shape != shapes[name]:
            raise CheckpointError(
                f"{origin}: {name} has shape {tuple(tensor.shape)}, but the running model's is "
                f"{shapes[name]}"
            )
    for name in shapes:
        if name not in tensors:
            raise CheckpointError(
                f"{origin} lacks {name}; it must hold every tensor of the model's state_dict()"
            )


def _check_finite(tensors: Mapping[str, Tensor], origin: str, on_read: Callable[[], None]) -> None:
    """Every tensor is queued before any is waited for."""
    extremes = {}
    for name, tensor in tensors.items():
        extremes[name] = torch.stack(tensor.aminmax())
        on_read()
    for name, pair in extremes.items():
        if not all(map(math.isfinite, pair.tolist())):
            raise CheckpointError(f"{origin}: {name} holds values that are not finite")
