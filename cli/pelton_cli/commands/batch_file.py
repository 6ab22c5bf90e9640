"""Reads a file of requests in OpenAI's batch format, and keeps the file of their results."""

import fcntl
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pelton_common.errors import StartupError
from pelton_common.json_text import parse_json

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_MAX_DEPTH = 500  # the server has the real limits; this one keeps the row writable as JSON
_RESULT_START = b'{"id": "batch_req_'

# What a result answers: a custom_id, or for a row with none of its own, the line's number.
Key = tuple[str, str | int]


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    mistake: str = ""

    @property
    def key(self) -> Key:
        return _key(self.custom_id, self.line)


def read_rows(path: Path) -> Iterator[Row]:
    """One at a time. A line that is no request gives a row with a mistake."""
    first_lines: dict[str | int, int] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode("utf-8-sig")
            except UnicodeDecodeError:
                yield Row(number, mistake="it is not UTF-8 text")
                continue
            if text.strip():
                yield _row(number, text, first_lines)


def _row(number: int, text: str, first_lines: dict[str | int, int]) -> Row:
    try:
        fields = parse_json(text.strip(), _MAX_DEPTH)
    except ValueError as error:
        return Row(number, mistake=f"it is {error}")
    if not isinstance(fields, dict):
        return Row(number, mistake="it is not a JSON object")
    custom_id, method, url, body = map(fields.get, ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str | int):
        return Row(number, mistake="it needs a custom_id that is a string")
    if (first := first_lines.setdefault(custom_id, number)) != number:
        return Row(number, mistake=f"its custom_id {custom_id!r} is that of line {first}")
    if str(method or "POST").upper() != "POST":
        return Row(number, custom_id, mistake=f"its method is {method!r:.40}, but must be POST")
    if url not in ROUTES:
        mistake = f"its url is {url!r:.80}, but must be one of {', '.join(ROUTES)}"
        return Row(number, custom_id, mistake=mistake)
    if not isinstance(body, dict):
        return Row(number, custom_id, mistake="it needs a body that is a JSON object")
    return Row(number, custom_id, url, body)


def _key(custom_id: str | int | None, line: int) -> Key:
    return ("line", line) if custom_id is None else ("custom_id", custom_id)


class Results:
    """Only ever appends whole lines, so a kill can tear at most the last."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        """`file` is `path`, opened for reading and appending."""
        self.done: set[Key] = set()  # by earlier runs
        self.failed = 0
        self.first_failure = ""
        self._path, self._file = path, file
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another `pelton batch` is writing {path}") from None
        file.seek(0)
        for number, line in enumerate(file, 1):
            self._recall(number, line)

    def add(self, row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        result = {
            "id": f"batch_req_{uuid.uuid4().hex}",
            "custom_id": row.custom_id,
            "response": response,
            "error": error and error | {"line": row.line},
        }
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def _recall(self, number: int, line: bytes) -> None:
        if not line.strip():
            return
        last = not line.endswith(b"\n")
        try:
            result = json.loads(line)
            error = result["error"] or {}
            self.done.add(_key(result["custom_id"], error.get("line", 0)))
            self._count(result)
        except (AttributeError, KeyError, TypeError, ValueError):
            # A machine that loses power can leave zeros in place of the last bytes.
            if last and _RESULT_START.startswith(line.rstrip(b"\0")[: len(_RESULT_START)]):
                self._file.truncate(self._file.tell() - len(line))
                return
            raise StartupError(
                f"line {number} of {self._path} is not the result of a batch: "
                "name a new file for the results, or remove that line"
            ) from None
        if last:
            self._file.write(b"\n")

    def _count(self, result: dict[str, Any]) -> None:
        if error := result["error"]:
            self.failed += 1
            failure = f"line {error.get('line')}: {error.get('message')}"
            self.first_failure = self.first_failure or failure
