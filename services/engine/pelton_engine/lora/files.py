"""An adapter as peft saves it, checked whole against the model."""

import re
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_common.checkpoint import ADAPTER_WEIGHTS
from pelton_common.errors import CheckpointError
from pelton_engine.lora.config import EXPERTS_REFUSAL, IN_EXPERTS, MERGE_CURE, read_adapter_config
from pelton_engine.lora.copies import check_copies
from pelton_engine.model.loading.checkpoint import table_name
from pelton_engine.model.loading.files import open_weights
from pelton_engine.model.loading.parameters import Table, stored_shapes
from pelton_engine.model.loading.source import WeightSource

# Keys of the table. A stored matrix that is in one of them is in no other kind.
_ADAPTABLE = re.compile(
    r"\d+\.(qkv|output_gate|deltanet|rates|mamba|output|gate_up|down|shared_gate"
    r"|latent_in|latent_out|ple_gate|ple_output)|ple_projection"
)
_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|original_module)\b")
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")


class Factors(NamedTuple):
    """A matrix gains up @ down. Both are float32, and the scale is in `up`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


class StoredAdapter(NamedTuple):
    factors: dict[str, Factors]  # by the name of the stored matrix
    rank: int  # the largest
    digest: str


def adaptable(table: Table) -> Table:
    return {key: parameter for key, parameter in table.items() if _ADAPTABLE.fullmatch(key)}


def read_adapter(
    folder: Path, model: WeightSource, max_rank: int, reads_base: bool = True
) -> StoredAdapter:
    """Unless it `reads_base`, it takes the adapter's copies of the base's tensors on trust."""
    config, path = read_adapter_config(folder), folder / ADAPTER_WEIGHTS
    shapes = stored_shapes(adaptable(model.table))
    factors, digest = {}, sha256()
    modules, copies = _read_tensors(path, model)
    for module, halves in sorted(modules.items()):
        name, rank = table_name(f"{module}.weight", model.spec), config.rank(module)
        if name is None or name not in shapes:
            if IN_EXPERTS.search(module.removesuffix("down_proj").removesuffix("gate_up_proj")):
                raise CheckpointError(f"{path}: {EXPERTS_REFUSAL}")
            raise CheckpointError(
                f"{path}: {module} is not a projection of this model's mixers or dense "
                f"feed-forward parts; check the base model, or {MERGE_CURE}"
            )
        if rank > max_rank:
            raise CheckpointError(
                f"{path}: {module} has rank {rank}, but the limit is {max_rank} (--max-lora-rank)"
            )
        outputs, inputs = shapes[name]
        down = _checked(path, module, "A", halves, (rank, inputs))
        up = _checked(path, module, "B", halves, (outputs, rank), config.scale(module))
        factors[name] = Factors(down, up)
        digest.update(name.encode() + down.numpy().tobytes() + up.numpy().tobytes())
    if not factors:
        raise CheckpointError(f"{path} holds no tensor for the text model; save the adapter again")
    if copies and reads_base:
        check_copies(path, copies, model.folder)
    rank = max(len(each.down) for each in factors.values())
    return StoredAdapter(factors, rank, digest.hexdigest())


def _read_tensors(
    path: Path, model: WeightSource
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Each module's A and B; and whole tensors of the base, by the names of the table."""
    if not path.exists() and (pickle := path.with_suffix(".bin")).exists():
        raise CheckpointError(
            f"{pickle} is a pickle, which can run code when loaded; convert it to safetensors"
        )
    file, found, copies = open_weights(path), dict[str, dict[str, Tensor]](), {}
    of_base = stored_shapes(model.table)
    for stored in file.keys():  # noqa: SIM118 - it is no dict
        name = stored.removeprefix(_PREFIX)
        if (own := table_name(_WRAPPERS.sub("", name), model.spec)) is None:
            continue
        if own in of_base:
            copies[own] = file.get_tensor(stored)
        elif match := _FACTOR.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = file.get_tensor(stored)
        else:
            raise CheckpointError(f"{path}: {name} is no plain LoRA matrix; {MERGE_CURE}")
    return found, copies


def _checked(
    path: Path,
    module: str,
    half: str,
    halves: dict[str, Tensor],
    shape: tuple[int, int],
    scale: float = 1.0,
) -> Tensor:
    """A copy, since the file may be deleted or rewritten once it is loaded."""
    name, tensor = f"{path}: {module}.lora_{half}.weight", halves.get(half)
    if tensor is None:
        raise CheckpointError(f"{name} is missing; save the adapter again")
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name} has shape {tuple(tensor.shape)}, but the model and adapter_config.json call "
            f"for {shape}; check that the adapter was trained on this model"
        )
    if not tensor.is_floating_point():
        raise CheckpointError(f"{name} is {tensor.dtype}, but must hold floats")
    values = tensor.to(torch.float32) * scale
    if not values.sum().isfinite():
        raise CheckpointError(f"{name} holds values that are not finite")
    return values
