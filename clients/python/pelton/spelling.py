"""Suggests the name that a misspelt one was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, 1, likeness)), None)


def did_you_mean(meant: str | None) -> str:
    """The end of a message."""
    return f"; did you mean {meant}?" if meant else ""
