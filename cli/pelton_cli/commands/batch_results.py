"""Keeps the file of a batch's results, which is also the record of what is done."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pelton_cli.commands.batch_rows import Key, Row, key_of
from pelton_common.errors import StartupError

_RESULT_START = b'{"id": "batch_req_'


class _Earlier(NamedTuple):
    """A result of an earlier run."""

    line: int  # of the results
    digest: str | None  # of its row; the first release kept none
    status: int | None  # None if the row could not be sent
    failure: str

    def answers(self, row: Row) -> bool:
        if self.status is None:
            return bool(row.mistake) and self.digest in (None, row.digest)
        is_servers_fault = self.status >= 500 or self.status == 408
        return self.digest in (None, row.digest) and not is_servers_fault


class Results:
    """Only ever appends whole lines or replaces the file, so a kill can tear at most the last."""

    def __init__(self, path: Path) -> None:
        self.done: set[Key] = set()  # by earlier runs
        self.failures = 0
        self.first_failure = ""
        self._path = path
        self._earlier: dict[Key, _Earlier] = {}
        self._stale_lines: set[int] = set()
        self._files = [_open_locked(path)]  # one that was replaced stays locked too

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()

    def compare(self, rows: Iterable[Row]) -> None:
        """Finds which of the rows are `done`, and which results no longer answer theirs."""
        self._files[-1].seek(0)
        for number, line in enumerate(self._files[-1], 1):
            self._recall(number, line)
        for row in rows:
            earlier = self._earlier.pop(row.key, None)
            if earlier and earlier.answers(row):
                self.done.add(row.key)
                self._count(earlier.failure)
            elif earlier:
                self._stale_lines.add(earlier.line)
        # A complaint about a line goes when the line is mended. An answer stays without its row.
        self._stale_lines |= {each.line for each in self._earlier.values() if each.status is None}
        self._earlier.clear()

    def drop_stale(self) -> None:
        if not self._stale_lines:
            return
        path = self._path.resolve()
        draft, old = path.with_name(f".{path.name}.new"), self._files[-1]
        self._files.append(new := _open_locked(draft))
        new.truncate(0)
        old.seek(0)
        new.writelines(line for n, line in enumerate(old, 1) if n not in self._stale_lines)
        new.flush()
        os.fsync(new.fileno())
        shutil.copymode(path, draft)
        draft.replace(path)
        self._stale_lines.clear()

    def add(self, row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        result = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": row.custom_id,
            "response": response,
            "error": error and error | {"line": row.line},
            "row_digest": row.digest,
        }
        self._files[-1].write(json.dumps(result).encode() + b"\n")
        self._files[-1].flush()
        self._count(_failure(result))

    def _recall(self, number: int, line: bytes) -> None:
        if not line.strip():
            return
        file, last = self._files[-1], not line.endswith(b"\n")
        try:
            result = json.loads(line)
            key = key_of(result["custom_id"], (result["error"] or {}).get("line", 0))
            status = int(result["response"]["status_code"]) if result["response"] else None
            self._earlier[key] = _Earlier(
                number, result.get("row_digest"), status, _failure(result)
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            # A machine that loses power can leave zeros in place of the last bytes.
            if last and _RESULT_START.startswith(line.rstrip(b"\0")[: len(_RESULT_START)]):
                file.truncate(file.tell() - len(line))
                return
            raise StartupError(
                f"line {number} of {self._path} is not the result of a batch: "
                "name a new file for the results, or remove that line"
            ) from None
        if last:
            file.write(b"\n")

    def _count(self, failure: str) -> None:
        if failure:
            self.failures += 1
            self.first_failure = self.first_failure or failure


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"another `pelton batch` is writing {path}") from None
    return file


def _failure(result: dict[str, Any]) -> str:
    error = result["error"]
    return f"line {error.get('line')}: {error.get('message')}" if error else ""
