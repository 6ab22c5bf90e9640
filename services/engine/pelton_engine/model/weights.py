"""Every parameter that a model holds, listed as its layers ask for them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torch import Tensor, contiguous_format

from pelton_engine.model.layers.linear import Linear
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.ranks import Ranks
from pelton_kernels.types import Norm
from pelton_kernels.weights import Weight

Value = TypeVar("Value", Tensor, Weight)


class ModelWeights:
    """Each method that loads takes a key of the source's table."""

    def __init__(self, loader: Loader, ranks: Ranks) -> None:
        self.loader, self.ranks = loader, ranks
        self.ops, self.spec = loader.ops, loader.source.spec
        self.linears: dict[str, Linear] = {}  # of the layers, by key
        self._listed: list[tuple[Callable[[Loader], Tensor | Weight], Tensor | Weight]] = []

    def __contains__(self, key: str) -> bool:
        return key in self.loader.source.table

    def linear(self, key: str, with_bias: bool = True) -> Linear:
        self.linears[key] = Linear(self.ops, self.ranks, self.matrix(key, with_bias))
        return self.linears[key]

    def small_linear(self, key: str) -> Linear:
        """Of a few outputs, and never quantized."""
        weight = self._list(lambda load: load.plain_matrix(key))
        self.linears[key] = Linear(self.ops, self.ranks, weight)
        return self.linears[key]

    def matrix(self, key: str, with_bias: bool = True) -> Weight:
        return self._list(lambda load: load.matrix(key, load.bias(key) if with_bias else None))

    def arranged(self, key: str, arrange: Callable[[Tensor], Tensor]) -> Weight:
        """A matrix that is stored in another shape. It is never quantized."""

        def read(load: Loader) -> Weight:
            values = arrange(load.tensor(key)).clone(memory_format=contiguous_format)
            return load.ops.pack(Weight(values, bias=load.bias(key)))

        return self._list(read)

    def vector(self, key: str) -> Tensor:
        return self._list(lambda load: load.tensor(key).clone())

    def floats(self, key: str) -> Tensor:
        return self._list(lambda load: load.floats(key))

    def norm(self, key: str, eps: float, gain: float = 1.0, offset: float = 0.0) -> Norm:
        if offset := offset or self.spec.norm_offset:  # 16 bits would lose most of a small weight
            return Norm(self._list(lambda load: load.floats(key) + offset), eps, gain)
        return Norm(self.vector(key), eps, gain)

    def tensors(self) -> list[Tensor]:
        return [tensor for _, held in self._listed for tensor in _tensors(held)]

    def reload(self, source: WeightSource) -> None:
        """Into the same memory, so that graphs stay valid. One parameter is held twice at most."""
        loader = replace(self.loader, source=source)
        for read, held in self._listed:
            _overwrite(held, read(loader))

    def _list(self, read: Callable[[Loader], Value]) -> Value:
        held = read(self.loader)
        self._listed.append((read, held))
        return held


def _overwrite(held: Tensor | Weight, fresh: Tensor | Weight) -> None:
    for old, new in zip(_tensors(held), _tensors(fresh), strict=True):
        if 0 in old.stride():  # it is packed, and its strides say nothing
            old.untyped_storage().copy_(new.untyped_storage())
        else:
            old.copy_(new)


def _tensors(value: Tensor | Weight) -> list[Tensor]:
    return value.tensors() if isinstance(value, Weight) else [value]
