"""Calls a compiled library's ops with nested tuples. csrc/wire.h explains how they are flattened.

An eager step makes hundreds of calls, so each op gets a function that is written out for it.
"""

import ast
import struct
from collections.abc import Callable
from typing import Any

import torch

Layout = str | tuple["Layout", ...] | list["Layout"]


class Library:
    """Its attributes are the ops of `torch.ops.<namespace>`, once `build.load` has run."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = getattr(getattr(torch.ops, self._namespace), name)
        caller = _Caller(ast.literal_eval(op.layout())).compile(name, op.default)
        setattr(self, name, caller)
        return caller


class _Caller:
    def __init__(self, parameters: tuple[Layout, ...]) -> None:
        self._statements: list[str] = []
        self._objects: list[str] = []
        self._numbers: list[str] = []
        self._format = "="
        self._parameters = [f"argument{index}" for index in range(len(parameters))]
        for name, layout in zip(self._parameters, parameters, strict=True):
            self._flatten(name, layout)

    def compile(self, name: str, op: Callable[..., Any]) -> Callable[..., Any]:
        arguments = [*self._objects, f"pack({', '.join(self._numbers)})"]
        body = [*self._statements, f"return op({', '.join(arguments)})"]
        source = "\n    ".join([f"def {name}({', '.join(self._parameters)}):", *body])
        scope: dict[str, Callable[..., Any]] = {"op": op, "pack": struct.Struct(self._format).pack}
        exec(compile(source, f"<op {name}>", "exec"), scope)
        return scope[name]

    def _flatten(self, name: str, layout: Layout) -> None:
        if isinstance(layout, tuple):
            parts = [f"{name}_{index}" for index in range(len(layout))]
            self._statements.append(f"[{', '.join(parts)}] = {name}")
            for part, inner in zip(parts, layout, strict=True):
                self._flatten(part, inner)
        elif isinstance(layout, list):
            self._flatten(f"{name} is not None", "q")
            self._statements.append(f"{name}_ = {_blank(layout[0])} if {name} is None else {name}")
            self._flatten(f"{name}_", layout[0])
        elif layout == "o":
            self._objects.append(name)
        else:
            self._numbers.append(name)
            self._format += layout


def _blank(layout: Layout) -> object:
    if isinstance(layout, tuple):
        return tuple(map(_blank, layout))
    return None if layout == "o" or isinstance(layout, list) else 0
