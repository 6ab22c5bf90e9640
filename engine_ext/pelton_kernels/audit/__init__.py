"""Runs a back end's ops beside the reference's, on the same arguments, and keeps the differences.

It has no list of ops, so it checks whichever ones a model calls.
"""

import inspect
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from pelton_kernels.audit.arguments import Arguments, Translator, caches, describe, leaves, readable
from pelton_kernels.audit.findings import Findings
from pelton_kernels.ops import Ops
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.weights import Weight

_OUTPUTS_AT_ONCE = 16_384  # bounds the float32 copies that dequantizing a head makes


class Audit:
    def __init__(self) -> None:
        self.findings = Findings()
        self.is_on = False  # not during a start, whose rehearsal writes every row to one page
        self.running = ""  # the last call, for a report of a crash
        self._translator = Translator()
        self._checked: set[str] = set()

    def wrap(self, ops: Ops) -> Ops:
        """Matrices of one shape and format become one matrix, so use random weights."""
        return cast(Ops, _Pair(self._call, ops, _Reference()))

    def _call(self, own: Any, reference: Any, *args: Any, **keywords: Any) -> Any:
        name = reference.__name__
        if name == "pack":
            return self._translator.pack(own, *args)
        if name == "planner":
            return _Pair(self._call, own(*args), reference(*args))
        if name.startswith("plan_"):
            plan = own(*args, **keywords)
            self._translator.note_plan(plan, reference(*args, **keywords))
            return plan
        arguments = inspect.signature(reference).bind(*args, **keywords).arguments
        if not self.is_on or not leaves(arguments, Tensor):
            return own(*args, **keywords)
        self.running = call = f"{name}({describe(arguments)})"
        if not self._is_due(call, arguments):
            return own(*args, **keywords)
        self._checked.add(call)
        copies = self._translator.translate(arguments)
        result, expected = own(*args, **keywords), reference(**copies)
        if (result is None) != (expected is None):  # only one has added it to the residual
            _add_to_residual(result, arguments)
            _add_to_residual(expected, copies)
            result = expected = None
        written = zip(readable(arguments), readable(copies), strict=True)
        results = zip(leaves(result, Tensor), leaves(expected, Tensor), strict=True)
        self.findings.add(name, call, arguments, [*results, *written])
        return result

    def _is_due(self, call: str, arguments: Arguments) -> bool:
        """Each shape is checked once. The reference must see every call on a cache that it has."""
        if caches(arguments):
            return self._translator.has_twins(arguments)
        return call not in self._checked


def _add_to_residual(pending: Tensor | None, arguments: Arguments) -> None:
    if pending is not None:
        arguments["residual"].add_(pending)


class _Pair:
    """Has the attributes of `own`. Methods that the reference has too go through `call`."""

    def __init__(self, call: Callable[..., Any], own: object, reference: object) -> None:
        self._call, self._own, self._reference = call, own, reference

    def __getattr__(self, name: str) -> Any:
        own, reference = getattr(self._own, name), getattr(self._reference, name, None)
        return partial(self._call, own, reference) if callable(reference) else own


class _Reference(ReferenceOps):
    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        firsts = range(0, weight.shape[0], _OUTPUTS_AT_ONCE)
        parts = (weight.with_rows(itemgetter(slice(at, at + _OUTPUTS_AT_ONCE))) for at in firsts)
        product = torch.cat([ReferenceOps.linear(self, x, part) for part in parts], dim=1)
        return product if out is None else out.copy_(product)
