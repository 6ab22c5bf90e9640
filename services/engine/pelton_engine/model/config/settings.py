"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pelton_common.checkpoint import read_json
from pelton_common.errors import CheckpointError


@dataclass(frozen=True, slots=True)
class Settings:
    """A JSON object. A null counts as absent, and an absent key with no default is an error."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Settings":
        return cls(path, read_json(path, optional=optional))

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def is_null(self, key: str) -> bool:
        return key in self.values and self.values[key] is None

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(f"{key} is {value!r}, but must be an object")
        return Settings(self.path, value)

    def with_defaults(self, **defaults: object) -> "Settings":
        """For keys that are not there at all. A null stays, since it can mean "off"."""
        return Settings(self.path, {**defaults, **self.values})

    def with_values(self, **values: object) -> "Settings":
        return Settings(self.path, {**self.values, **values})

    def each(self, key: str, count: int) -> list["Settings"]:
        """A list of this length, as settings that hold one of its items each under `key`."""
        items = self.get(key)
        if not isinstance(items, list) or len(items) != count:
            raise self.error(f"{key} must be a list of {count} items")
        return [Settings(self.path, {key: item}) for item in items]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(f"{key} is {value!r}, but must be true or false")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"{key} is missing; restore the file from the model's source")
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self.error(f"{key} is {value!r:.40}, but must be a finite number")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        if value <= 0:
            raise self.error(f"{key} is {value:g}, but must be above 0")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.positive(key, default)
        if not value.is_integer():
            raise self.error(f"{key} is {value:g}, but must be a whole number")
        return int(value)

    def indices(self, key: str) -> list[int]:
        items = self.get(key, [])
        if not isinstance(items, list) or any(type(item) is not int for item in items):
            raise self.error(f"{key} is {items!r}, but must be a list of whole numbers")
        return items

    def require(self, key: str, *supported: object) -> None:
        """Accepts a key that is absent or has one of the supported values."""
        value = self.get(key)
        if value is not None and value not in supported:
            choices = " or ".join(map(repr, supported))
            raise self.error(f"{key} {value!r} is not supported; use a model with {choices}")

    def require_only(self, *keys: str) -> None:
        for key in self.values:
            if key not in keys and self.get(key) is not None:
                raise self.error(f"{key} is not supported; use a model without it")
