"""Loads a model again into the memory that it has, so that graphs stay valid."""

from dataclasses import dataclass, field, fields, is_dataclass

from torch import Tensor

from pelton_engine.model.loading.loader import Loader
from pelton_kernels.weights import Weight


@dataclass(frozen=True)
class ResidentLoader(Loader):
    """A matrix that it has loaded before is written over, so only one is ever held twice."""

    matrices: dict[str, Weight] = field(default_factory=dict)  # by key

    def matrix(self, key: str, bias: Tensor | None = None) -> Weight:
        return self._settled(key, super().matrix(key, bias))

    def plain_matrix(self, key: str) -> Weight:
        return self._settled(key, super().plain_matrix(key))

    def _settled(self, key: str, fresh: Weight) -> Weight:
        resident = self.matrices.setdefault(key, fresh)
        overwrite(resident, fresh)
        return resident


def overwrite(old: object, new: object) -> None:
    """Copies every tensor within `new` to the same place within `old`, which was built alike."""
    if old is new:
        return
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if 0 in old.stride():  # it is packed, and its strides say nothing
            old.untyped_storage().copy_(new.untyped_storage())
        else:
            old.copy_(new)
        return
    for old_member, new_member in zip(_members(old), _members(new), strict=True):
        overwrite(old_member, new_member)


def _members(whole: object) -> list[object]:
    if isinstance(whole, tuple | list):
        return list(whole)
    if isinstance(whole, dict):
        return list(whole.values())
    if is_dataclass(whole):
        return [getattr(whole, each.name) for each in fields(whole)]
    return list(getattr(whole, "__dict__", {}).values())
