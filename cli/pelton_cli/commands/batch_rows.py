"""Reads a file of requests: OpenAI's batch format, or the bodies alone, as lines or one array."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from pelton_common.errors import StartupError
from pelton_common.json_text import parse_json

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
ROUTES = (CHAT, COMPLETIONS, "/v1/responses", MESSAGES, EMBEDDINGS, RERANK, "/v2/rerank", SCORE)
# A row with no url goes by the first of these fields that it has.
_ROUTE_BY_FIELD = {
    "messages": CHAT,
    "prompt": COMPLETIONS,
    "text_1": SCORE,
    "query": RERANK,
    "input": EMBEDDINGS,
}
_MAX_DEPTH = 500  # the server has the real limits; this one keeps the row writable as JSON

# What a result answers: a custom_id, or for a line that is no row, the line's number.
Key = tuple[str, str | int]


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # or its place in an array
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    mistake: str = ""

    @property
    def key(self) -> Key:
        return key_of(self.custom_id, self.line)

    @property
    def digest(self) -> str:
        """Of what it asks. The order of keys counts, since a model sees that of a schema."""
        return sha256(json.dumps([self.url, self.body, self.mistake]).encode()).hexdigest()[:16]


def key_of(custom_id: str | int | None, line: int) -> Key:
    return ("line", line) if custom_id is None else ("custom_id", custom_id)


def read_rows(path: Path) -> Iterator[Row]:
    """One at a time. A line that is no request gives a row with a mistake."""
    first_lines: dict[str | int, int] = {}
    for number, fields in enumerate(_array(path), 1) if _is_array(path) else _lines(path):
        if isinstance(fields, ValueError):
            yield Row(number, mistake=f"it is {fields}")
        else:
            yield _row(number, fields, first_lines)


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield number, parse_json(text, _MAX_DEPTH)
            except UnicodeDecodeError:
                yield number, ValueError("not UTF-8 text")
            except ValueError as error:
                yield number, error


def _is_array(path: Path) -> bool:
    """An array on the first of several lines is only a bad row."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = filter(None, map(str.strip, file))
        first = next(lines, "")
        return first.startswith("[") and not (first.endswith("]") and next(lines, ""))


def _array(path: Path) -> list[Any]:
    try:
        items: list[Any] = parse_json(path.read_text(encoding="utf-8-sig"), _MAX_DEPTH)
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise StartupError(f"{path} begins as one JSON array, but it is {error}") from None
    return items


def _row(number: int, fields: Any, first_lines: dict[str | int, int]) -> Row:
    if not isinstance(fields, dict):
        return Row(number, mistake="it is not a JSON object")
    custom_id = f"line-{number}" if fields.get("custom_id") is None else fields["custom_id"]
    if not isinstance(custom_id, str | int):
        return Row(number, mistake="its custom_id must be a string")
    if (first := first_lines.setdefault(custom_id, number)) != number:
        return Row(number, mistake=f"its custom_id {custom_id!r} is that of line {first}")
    if str(method := fields.get("method") or "POST").upper() != "POST":
        return Row(number, custom_id, mistake=f"its method is {method!r:.40}, but must be POST")
    url, body = _request(fields)
    if not isinstance(body, dict):
        mistake = "it needs a body that is a JSON object, or messages or a prompt of its own"
        return Row(number, custom_id, mistake=mistake)
    url = url or next((to for name, to in _ROUTE_BY_FIELD.items() if name in body), COMPLETIONS)
    route = next((each for each in ROUTES if url in (each, each.removeprefix("/v1"))), None)
    if route is None:
        mistake = f"its url is {url!r:.80}, but must be one of {', '.join(ROUTES)}"
        return Row(number, custom_id, mistake=mistake)
    return Row(number, custom_id, route, body)


def _request(fields: dict[str, Any]) -> tuple[Any, Any]:
    """The url, if the row has one, and the body."""
    if "body" not in fields and fields.keys() & _ROUTE_BY_FIELD.keys():
        envelope = ("custom_id", "method", "url")
        return fields.get("url"), {k: v for k, v in fields.items() if k not in envelope}
    if "body" not in fields and "params" in fields:  # as in Anthropic's batches
        return MESSAGES, fields["params"]
    return fields.get("url"), fields.get("body")
