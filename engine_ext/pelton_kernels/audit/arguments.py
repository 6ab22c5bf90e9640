"""Makes the reference's arguments of a back end's.

Most are copied. Three kinds are in a layout that only the back end can read, so the reference has
its own: packed matrices, caches and plans.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pelton_kernels.recurrence import States
from pelton_kernels.types import AttentionPlan, Batch, Ints
from pelton_kernels.weights import Weight

T = TypeVar("T")
Arguments = Mapping[str, Any]  # by the names of the reference's parameters
_KV, _PLAN = "kv", "items"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return list(value) if isinstance(value, tuple | list) else []


def leaves(value: Any, kind: type[T], skipped: tuple[type, ...] = ()) -> list[T]:
    """Everything of this kind within a value, in order."""
    if isinstance(value, kind):
        return [value]
    parts = [] if isinstance(value, skipped) else _parts(value)
    return [leaf for part in parts for leaf in leaves(part, kind, skipped)]


def caches(arguments: Arguments) -> list[Tensor]:
    kv = [arguments[_KV]] if _KV in arguments else []
    return kv + [tensor for states in leaves(arguments, States) for tensor in states]


def readable(arguments: Arguments) -> list[Tensor]:
    """The tensors that mean the same to every back end. An op may have written to them."""
    plain = [value for name, value in arguments.items() if name not in (_KV, _PLAN)]
    tables = [batch.block_tables for batch in leaves(plain, Batch)]
    return leaves(plain, Tensor, skipped=(Weight, States, Batch)) + tables


def describe(value: Any) -> str:
    """Shapes, formats and settings, but no values of tensors."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Batch):
        return "batch"
    if isinstance(value, Weight):
        given = {field.name: getattr(value, field.name) for field in fields(value)}
        return f"Weight({describe({name: v for name, v in given.items() if v is not None})})"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={describe(part)}" for name, part in value.items())
    if parts := _parts(value):
        return f"({', '.join(map(describe, parts))})"
    return str(value)


class Translator:
    def __init__(self) -> None:
        self._packed: dict[str, Weight] = {}  # by description
        self._unpacked: dict[int, Weight] = {}  # by the identity of the packed values
        self._followed: dict[object, int] = {}  # the address of the first cache of each kind
        self._twins: dict[int, Tensor] = {}  # by address
        self._plans: list[tuple[AttentionPlan, AttentionPlan]] = []  # and the reference's

    def pack(self, pack: Callable[[Weight], Weight], weight: Weight) -> Weight:
        """Keeps one matrix of each kind, so that a model of any size fits twice."""
        if (kind := describe(weight)) not in self._packed:
            self._packed[kind] = pack(weight)
            self._unpacked[id(self._packed[kind].values)] = weight
        return self._packed[kind]

    def note_plan(self, own: AttentionPlan | Ints, reference: AttentionPlan | Ints) -> None:
        self._plans.append((_as_plan(own), _as_plan(reference)))

    def has_twins(self, arguments: Arguments) -> bool:
        """Only the first layer of each shape in each cache group has them."""
        tensors = caches(arguments)
        groups = [batch.block_tables.data_ptr() for batch in leaves(arguments, Batch)]
        kind, address = (describe(tensors), *groups), tensors[0].data_ptr()
        if kind not in self._followed:
            self._followed[kind] = address
            self._twins |= {tensor.data_ptr(): torch.zeros_like(tensor) for tensor in tensors}
        return self._followed[kind] == address

    def translate(self, arguments: Arguments) -> Arguments:
        made: dict[int, Any] = {}  # by identity, since x may be the residual that an op adds to
        copies = {
            name: made.setdefault(id(value), self._copy(value)) for name, value in arguments.items()
        }
        if _PLAN in arguments:
            copies[_PLAN] = self._plan_for(arguments[_PLAN], 0)[0]
        return copies

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            twin = self._twins.get(value.data_ptr())
            return value.clone() if twin is None else twin
        if isinstance(value, Weight):
            return self._unpacked[id(value.values)]
        if isinstance(value, Batch):
            work, kernels = self._plan_for(value.attention_work, value.attention_kernels)
            tables = value.block_tables.clone()
            return replace(
                value, block_tables=tables, attention_work=work, attention_kernels=kernels
            )
        if not (parts := [self._copy(part) for part in _parts(value)]):
            return value
        return type(value)(parts) if type(value) in (tuple, list) else type(value)(*parts)

    def _plan_for(self, work: Tensor, kernels: int) -> tuple[Tensor, int]:
        """A plan on the device is known by its words, which others may follow."""
        words = work.cpu().numpy()
        matches = [
            (len(own.words), order, reference)
            for order, (own, reference) in enumerate(self._plans)
            if own.kernels == kernels and np.array_equal(own.words, words[: len(own.words)])
        ]
        plan = max(matches)[2] if matches else AttentionPlan()
        return work.new_tensor(plan.words), plan.kernels


def _as_plan(plan: AttentionPlan | Ints) -> AttentionPlan:
    """A copy, since a planner may reuse its buffer."""
    if isinstance(plan, AttentionPlan):
        return plan._replace(words=plan.words.copy())
    return AttentionPlan(plan.copy())
