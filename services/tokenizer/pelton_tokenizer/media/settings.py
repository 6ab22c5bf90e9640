"""A checkpoint's image settings, from whichever of its files holds each."""

import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pelton_common.checkpoint import read_json
from pelton_common.errors import CheckpointError

Channels = tuple[float, ...]


class ImageSettings:
    """Older checkpoints have preprocessor_config.json; newer ones nest it in the processor's."""

    def __init__(self, folder: Path, overrides: Mapping[str, Any]) -> None:
        config = read_json(folder / "config.json")
        processor = read_json(folder / "processor_config.json", optional=True)
        image = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
        if "size" in overrides:  # Qwen's older names for it would win
            image = {**image, "min_pixels": None, "max_pixels": None}
        layers = (overrides, processor, image, config, config.get("vision_config") or {})
        if not all(isinstance(layer, Mapping) for layer in layers):
            raise CheckpointError("image_processor and vision_config must be JSON objects")
        self._values = ChainMap(*({k: v for k, v in d.items() if v is not None} for d in layers))
        self.unread = set(overrides)

    def get(self, name: str, default: Any) -> Any:
        self.unread.discard(name)
        return self._values.get(name, default)

    def count(self, name: str, default: int) -> int:
        return _count(name, self.get(name, default))

    def edge(self, name: str, key: str, default: int) -> int:
        """One entry of a size, which may also be a bare number."""
        size = self.get(name, default)
        return _count(name, (size.get(key) or default) if isinstance(size, dict) else size)

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _invalid(name, value, "a number above 0")
        return value

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise _invalid(name, value, "true or false")
        return value

    def channels(self, name: str, default: Channels) -> Channels:
        given = self.get(name, default)
        values = given if isinstance(given, list | tuple) else [given] * 3
        if len(values) != 3 or not all(isinstance(value, int | float) for value in values):
            raise _invalid(name, given, "a number for each of red, green and blue")
        return tuple(values)


def _count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise _invalid(name, value, "a whole number above 0")
    return value


def _invalid(name: str, value: Any, expected: str) -> CheckpointError:
    return CheckpointError(f"the image setting {name} is {value!r:.80}, but must be {expected}")
