"""What an engine was told to load, kept so that its successor can load it again."""

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pelton_common.checkpoint import read_json
from pelton_common.errors import StartupError
from pelton_engine.lora.initial import find_first_adapters
from pelton_engine.options import EngineOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Changes:
    """Since the start, whose own weights and adapters come from the options.

    This is the file's format. A field may be added, with a default, but none may change.
    """

    weight_dir: str = ""
    version: int = 0
    fingerprint: str = ""  # a `Served.checkpoint`
    loaded: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a folder and a digest
    unloaded: Sequence[str] = ()
    paused: bool = False
    max_lora_rank: int = 0  # that the engine had room for; 0 if that was not recorded

    def first_options(self, options: EngineOptions) -> EngineOptions:
        """Without the adapters that have since been replaced, whose folders may be gone."""
        superseded = options.lora.keys() & {*self.loaded, *self.unloaded}
        if not (superseded and self.max_lora_rank):
            return options
        kept = {name: path for name, path in options.lora.items() if name not in superseded}
        options = replace(options, lora=kept, max_loras=options.max_loras or len(options.lora))
        rank = max(self.max_lora_rank, find_first_adapters(options)[1].max_lora_rank or 0)
        return replace(options, max_lora_rank=options.max_lora_rank or rank)


class SupervisorCopy(NamedTuple):
    """The journal in the memory of the process that restarts the engine, where no disk can fail."""

    recalled: dict[str, Any] | None = None  # what the last engine kept
    keep: Callable[[dict[str, Any]], None] = lambda _: None


class Journal:
    """A change is `stage`d before it is made, and `commit`ted before anyone sees it."""

    def __init__(self, path: str | None, copy: SupervisorCopy) -> None:
        self._path = Path(path).expanduser() if path else None
        self._copy = copy
        self._writing = threading.Lock()
        self._complained = False
        fields = copy.recalled
        if fields is None and self._path:
            if not self._path.parent.is_dir():
                raise StartupError(f"--weights-journal {path}: {self._path.parent} is not a folder")
            fields = read_json(self._path, optional=True)
        try:
            self.changes = Changes(**fields or {})
        except TypeError:
            raise StartupError(f"--weights-journal {path} is some other file") from None
        copy.keep(asdict(self.changes))
        self._is_stale = copy.recalled is not None  # the last engine may have died between the two

    def stage(self, changes: Changes) -> None:
        """Raises OSError if the file cannot be written. A restart would see nothing of it."""
        if self._path:
            _write(_draft(self._path, "new"), changes)

    def commit(self, changes: Changes) -> None:
        with self._writing:
            if self._path:
                if not _draft(self._path, "new").exists():
                    self.stage(changes)
                _rename(_draft(self._path, "new"), self._path)
            self.changes = changes
            self._copy.keep(asdict(changes))

    def mend(self) -> None:
        """Writes the file again if it has been removed."""
        if not self._path or not self._writing.acquire(blocking=False):
            return
        try:
            if self._is_stale or not (self._path.exists() or self.changes == Changes()):
                _write(_draft(self._path, "mended"), self.changes)
                _rename(_draft(self._path, "mended"), self._path)
            self._is_stale = self._complained = False
        except OSError as error:
            if not self._complained:
                log.error("the journal %s cannot be written again: %s", self._path, error.strerror)
            self._complained = True
        finally:
            self._writing.release()


def _draft(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _write(path: Path, changes: Changes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        json.dump(asdict(changes), file)
        file.flush()
        os.fsync(file.fileno())


def _rename(draft: Path, path: Path) -> None:
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
