"""Counts rounded up, for the planners."""

from typing import TypeVar

from pelton_kernels.types import Ints

Count = TypeVar("Count", int, Ints)


def ceil_div(a: Count, b: Count | int) -> Count:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
