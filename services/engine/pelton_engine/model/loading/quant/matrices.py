"""A checkpoint's quantized matrices, each of which is several of its tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_common.errors import CheckpointError
from pelton_engine.model.loading.files import Reader, Stored
from pelton_engine.model.loading.quant.scheme import Part, Quantization, Scheme, Shape, module_of
from pelton_engine.model.loading.quant.tensor import QuantizedTensor, stack_experts

# What a tool has measured of the activations and the KV cache, which do not take its formats.
_UNUSED = re.compile(r"[._](activation|input|output|[qkv]|kv|prob)_((global_)?scale|zero_point)$")


class _Matrix(NamedTuple):
    scheme: Scheme
    shape: Shape
    parts: dict[str, tuple[Stored, Shape]]


class QuantizedMatrices:
    def __init__(self, read: Reader) -> None:
        self._read = read
        self.found: dict[str, _Matrix] = {}

    def take_from(
        self,
        stored: dict[str, Stored],
        shapes: Mapping[str, Shape],
        upright: Mapping[str, Shape],
        quantization: Quantization,
    ) -> None:
        """Checks the tensors of each matrix that has scales, and takes them out of `stored`.

        `upright` has the matrices that are transposed when plain.
        """
        for name in filter(_UNUSED.search, stored.keys() - shapes.keys()):
            del stored[name]
        quantization = quantization.without_skips()
        for name, shape in {**shapes, **upright}.items():
            schemes = quantization.candidates(name) if len(shape) > 1 else []
            if name in upright:
                turn = quantization.for_transposed
                schemes = list(map(turn, schemes)) if turn else []
            if matrix := _take(stored, name, shape, schemes, quantization.method):
                self.found[name] = matrix
                stored.pop(f"{name}_shape", None)
                bias = f"{module_of(name)}.bias"  # AutoGPTQ gives every module one, of zeros
                if bias in stored and bias not in shapes and not self._read(stored[bias]).any():
                    del stored[bias]

    def read(self, name: str, device: torch.device) -> QuantizedTensor:
        return self._decode(name, (), lambda role: self._part(name, role, device))

    def stack(self, names: list[str], device: torch.device) -> QuantizedTensor | None:
        """None if no one format holds these experts."""
        if not all(name in self.found for name in names):
            return None
        if len({(self.found[name].scheme, *self.found[name].parts) for name in names}) > 1:
            return stack_experts([self.read(name, device) for name in names])

        def stacked(role: str) -> Tensor:  # so that decoding takes a few calls, not thousands
            return torch.stack([self._part(name, role, device) for name in names])

        return self._decode(names[0], (len(names),), stacked)

    def _part(self, name: str, role: str, device: torch.device) -> Tensor:
        stored, shape = self.found[name].parts[role]
        return self._read(stored).to(device).reshape(shape)

    def _decode(self, name: str, experts: Shape, read: Callable[[str], Tensor]) -> QuantizedTensor:
        scheme, shape, parts = self.found[name]
        try:
            return scheme.decode({role: read(role) for role in parts}, (*experts, *shape))
        except ValueError as error:
            path = parts["values"][0].path
            raise CheckpointError(f"{path}: {name} is damaged: {error}") from None


def _take(
    stored: dict[str, Stored], name: str, shape: Shape, schemes: list[Scheme], method: str
) -> _Matrix | None:
    faults = []
    for scheme in schemes:
        parts = scheme.parts(name, shape)
        if parts["scales"].name not in stored:
            continue
        if fault := next(_faults(stored, parts, shape), None):
            faults.append(f"{fault} in {method}, {scheme}")
            continue
        present = {role: part for role, part in parts.items() if part.name in stored}
        return _Matrix(
            scheme, shape, {r: (stored.pop(p.name), p.shape) for r, p in present.items()}
        )
    if faults:
        raise CheckpointError(f"{faults[0]}; check that config.json belongs to these weights")
    return None


def _faults(stored: Mapping[str, Stored], parts: Mapping[str, Part], shape: Shape) -> Iterator[str]:
    for part in parts.values():
        if (found := stored.get(part.name)) is None:
            if not part.optional:
                path = stored[parts["scales"].name].path
                yield f"{path}: {part.name} is missing, but belongs to a matrix"
        elif found.dtype not in part.dtypes or _squeezed(found.shape) != _squeezed(part.shape):
            yield (
                f"{found.path}: {found.name} is {found.dtype} of shape {found.shape}, but must be "
                f"{' or '.join(part.dtypes)} of shape {part.shape} for a matrix of {shape}"
            )


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
