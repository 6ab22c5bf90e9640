"""A file that says what an engine was told to load, so that its successor can load it again."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pelton_common.checkpoint import read_json
from pelton_common.errors import StartupError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Changes:
    """Since the start, whose own weights and adapters come from the options."""

    weight_dir: str = ""
    version: int = 0
    fingerprint: str = ""
    loaded: dict[str, tuple[str, str]] = field(default_factory=dict)  # a folder and a digest
    unloaded: list[str] = field(default_factory=list)
    paused: bool = False


class Journal:
    def __init__(self, path: str | None) -> None:
        self._path = Path(path).expanduser() if path else None
        if self._path and not self._path.parent.is_dir():
            raise StartupError(f"--weights-journal {path}: {self._path.parent} is not a folder")
        try:
            self.changes = Changes(**(read_json(self._path, optional=True) if self._path else {}))
        except TypeError:
            raise StartupError(f"--weights-journal {path} is some other file") from None

    def save(self) -> None:
        if not self._path:
            return
        draft = self._path.with_name(f"{self._path.name}.new")
        try:
            draft.write_text(json.dumps(asdict(self.changes)))
            draft.replace(self._path)
        except OSError as error:
            log.error("a restart would lose the last change of weights or adapters: %s", error)
