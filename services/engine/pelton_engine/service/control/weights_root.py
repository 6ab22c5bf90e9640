"""Keeps callers' folders, and every file that would be read from them, below --weights-root."""

import os
from pathlib import Path

from pelton_common.checkpoint import read_json
from pelton_common.errors import CheckpointError, RequestError, StartupError

_INDEX = "model.safetensors.index.json"
_READ = ("*.safetensors", _INDEX, "config.json", "adapter_config.json", "quant*_config.json")


class WeightsRoot:
    def __init__(self, root: str) -> None:
        self._root = Path(root).expanduser().resolve()
        if not self._root.is_dir():
            raise StartupError(f"--weights-root {root} is not a folder; create it first")

    def find(self, given: str) -> str:
        """The folder, with no link in its path. A relative one starts from the root."""
        if not given:
            raise RequestError("no folder was given")
        try:
            folder = self._inside(self._root / given)
            if not folder.is_dir():
                raise RequestError(f"{str(folder)!r} is not a folder")
            for pattern in _READ:
                for path in folder.glob(pattern):
                    self._check_file(path)
            shards = read_json(folder / _INDEX, optional=True).get("weight_map")
            for name in set(map(str, shards.values())) if isinstance(shards, dict) else ():
                self._check_file(folder / name)
        except (CheckpointError, OSError, ValueError) as error:
            raise RequestError(f"{given!r:.300} cannot be read: {error}") from None
        return str(folder)

    def _check_file(self, path: Path) -> None:
        if self._inside(path).exists() and not path.is_file():
            raise RequestError(f"{path} is not a plain file")

    def _inside(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._root):
            raise RequestError(f"{str(path)!r:.300} leads outside --weights-root {self._root}")
        return real
