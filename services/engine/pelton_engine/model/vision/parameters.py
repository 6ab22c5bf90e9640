"""A tower's table of parameters. It is read apart from the decoder's, and no rank shares it."""

from dataclasses import replace

from pelton_engine.model.encoder.parameters import (
    encoder_parameters,
    linear_parameters,
    norm_parameters,
)
from pelton_engine.model.loading.parameters import Parameter, Piece, Table, whole
from pelton_engine.model.names import Names
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import (
    AxisPositions,
    Convolve,
    GridPositions,
    Normalize,
    Project,
    Standardize,
    Step,
    TowerSpec,
)

ENCODER = "encoder"


def tower_parameters(tower: TowerSpec) -> Table:
    table = encoder_parameters(tower.encoder, ENCODER) if tower.encoder else {}
    for prefix, steps in tower.step_lists.items():
        for index, step in enumerate(steps):
            table |= _step_parameters(f"{prefix}.{index}", step)
    return table


def with_tower_names(model: ModelSpec, tower: TowerSpec) -> ModelSpec:
    """A spec with which a source of weights finds the tower's tensors, and no others."""
    own = tower.names
    names = Names(respelt=own.respelt, unused=own.unused, roots=own.roots)
    return replace(model, names=names, tied_embeddings=False, norm_offset=0.0)


def _step_parameters(key: str, step: Step) -> Table:
    match step:
        case Normalize(str(module), size):
            return norm_parameters(key, module, size, step.rms)
        case Project(module, outputs, inputs, inputs_first=True):
            return {key: whole(module, (inputs, outputs))}
        case Project(module, outputs, inputs, bias):
            return linear_parameters(key, module, outputs, inputs, bias)
        case Convolve(module, outputs):
            filters = whole(f"{module}.weight", step.stored_shape)
            return linear_parameters(key, module, outputs, 0, step.bias) | {key: filters}
        case GridPositions(module, side, size):
            return {key: whole(f"{module}.weight", (side * side, size))}
        case AxisPositions(tensor, count, size, axis_first):
            shape = (2, count, size) if axis_first else (count, 2, size)
            return {key: Parameter((Piece(tensor, shape, range(shape[1])),))}
        case Standardize(_, size, (bias_name, scale_name)):
            return {key: whole(scale_name, (size,)), f"{key}_bias": whole(bias_name, (size,))}
    return {}
