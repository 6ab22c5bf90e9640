"""The folder in which the workers of one service keep their metrics' files."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from prometheus_client import Metric
from prometheus_client.multiprocess import MultiProcessCollector


class MetricsFolder:
    """It is temporary, so a cleaner may delete it or its files at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._renewals = 0
        self._open()

    def writer_name(self) -> str:
        """prometheus_client starts new files whenever this changes."""
        return self._name

    def read(self) -> Iterable[Metric]:
        """The metrics of all the workers, past and present, summed."""
        # A file is empty for a moment after it is made.
        with suppress(FileNotFoundError):
            files = [str(path) for path in self._path.glob("*.db") if path.stat().st_size]
            return cast(Iterable[Metric], MultiProcessCollector.merge(files))  # type: ignore[no-untyped-call]
        return ()

    def renew_if_damaged(self) -> bool:
        names = (f"counter_{self._name}.db", f"histogram_{self._name}.db")
        if all((self._path / name).exists() for name in names):
            return False
        old = self._descriptor
        self._renewals += 1
        self._open()
        os.close(old)
        return True

    def is_speaker(self) -> bool:
        """True for one worker at a time, which logs what concerns them all."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _open(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self._name = f"{os.getpid()}-{self._renewals}"
