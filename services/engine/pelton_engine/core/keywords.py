"""Makes a public dataclass name the field that a misspelt keyword was meant to be."""

import difflib
import functools
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def suggesting_keywords(cls: type[T]) -> type[T]:
    known = {field.name for field in fields(cls)}  # type: ignore[arg-type]
    init = cls.__init__

    @functools.wraps(init)
    def checked_init(self: T, /, *args: Any, **given: Any) -> None:
        for name in given.keys() - known:
            for meant in difflib.get_close_matches(name, known, 1):
                raise TypeError(f"unexpected keyword argument {name!r}; did you mean {meant!r}?")
        init(self, *args, **given)

    cls.__init__ = checked_init  # type: ignore[assignment, method-assign]
    return cls
