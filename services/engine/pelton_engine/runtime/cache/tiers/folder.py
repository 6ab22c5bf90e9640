"""The disk tier's files. Any number of engines may share them, and any may be killed at any time.

A file is a unit's bytes, and then a checksum of those and of its name. It appears by a rename, and
its date is that of its last use. No file of another name or owner is read or removed.
"""

import errno
import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from pelton_common.errors import StartupError

log = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{40}\.kv(\.\w+)?")  # the longer is being written, or once was
_CHECKSUM_BYTES = 16
_SLACK = 16  # one part in so many of the limit is written between two looks at the whole folder


class _Entry(NamedTuple):
    used: int
    size: int
    path: str


def check_folder(path: Path) -> None:
    """Makes it, if it is not there."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--kv-disk {path} cannot be made a folder: {error.strerror}") from None
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise StartupError(f"--kv-disk {path} is not writable by user {os.geteuid()}")


class Folder:
    """One thread writes and trims, and any may read."""

    def __init__(self, path: Path, limit: int) -> None:
        self.stored_bytes = self.evicted_bytes = 0
        self._path, self.limit = path, limit
        self._unseen_bytes = 0  # written since the last look
        self._has_failed = False

    def touch(self, name: bytes, size: int) -> bool:
        """Marks a file as just used, if it is there."""
        with suppress(OSError):
            if _is_sound(os.lstat(path := self._file(name)), size):
                os.utime(path)
                return True
        return False

    def read(self, name: bytes, into: memoryview) -> bool:
        path, checksum = self._file(name), bytearray(_CHECKSUM_BYTES)
        with suppress(OSError), open(path, "rb", opener=_open_plainly) as file:
            if _is_sound(os.fstat(file.fileno()), len(into)):
                file.readinto(into)
                file.readinto(checksum)
                if checksum == _checksum(name, into):
                    return True
                os.unlink(path)  # so that it is written again
        return False

    def write(self, name: bytes, content: memoryview) -> bool:
        size = len(content) + _CHECKSUM_BYTES
        if size > self.limit:
            return False
        if self.stored_bytes + size > self.limit or self._unseen_bytes > self.limit // _SLACK:
            self.trim(self.limit - max(size, self.limit // _SLACK))
        try:
            self._write(self._file(name), content, _checksum(name, content))
        except OSError as error:
            if not self._has_failed:
                log.warning("--kv-disk %s cannot be written to: %s", self._path, error.strerror)
            self._has_failed = True
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.trim(self.stored_bytes - self.stored_bytes // _SLACK)
            return False
        self.stored_bytes += size
        self._unseen_bytes += size
        return True

    def trim(self, most: int) -> None:
        """Removes the least recently used files, down to so many bytes."""
        entries = sorted(self._entries())
        stored = sum(entry.size for entry in entries)
        for entry in entries:
            if stored <= most:
                break
            with suppress(OSError):  # another engine was quicker
                os.unlink(entry.path)
                self.evicted_bytes += entry.size
            stored -= entry.size
        self.stored_bytes, self._unseen_bytes = stored, 0

    def _entries(self) -> list[_Entry]:
        entries = []
        with suppress(OSError), os.scandir(self._path) as files:
            for file in files:
                with suppress(OSError):
                    if _OURS.fullmatch(file.name):
                        found = file.stat(follow_symlinks=False)
                        if found.st_uid == os.geteuid():
                            entries.append(_Entry(found.st_mtime_ns, found.st_size, file.path))
        return entries

    def _write(self, path: Path, content: memoryview, checksum: bytes) -> None:
        self._path.mkdir(0o700, parents=True, exist_ok=True)  # someone may have removed it
        descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=self._path)
        try:
            with open(descriptor, "wb") as file:
                file.writelines((content, checksum))
            os.replace(partial, path)
        except OSError:
            os.unlink(partial)
            raise

    def _file(self, name: bytes) -> Path:
        return self._path / f"{name.hex()[:40]}.kv"


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_sound(found: os.stat_result, size: int) -> bool:
    return found.st_uid == os.geteuid() and found.st_size == size + _CHECKSUM_BYTES


def _checksum(name: bytes, content: memoryview) -> bytes:
    digest = xxh3_128(name)
    digest.update(content)
    return digest.digest()
