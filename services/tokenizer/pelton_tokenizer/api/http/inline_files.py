"""Lifts inline files out of a JSON body, so that what is counted and parsed in one go is small."""

import re
import secrets
from typing import Any

import pydantic_core

from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.limits import MAX_REQUEST_BYTES

# Inside a string these quotes would be escaped, so this always ends where a value begins.
_FILE_FIELD = re.compile(rb'"(?:url|image_url|image|data|file_data)"\s{0,64}:\s{0,64}"')
_SHORTEST_FILE = 1024
_STAND_IN = secrets.token_hex(12)


class InlineFiles:
    def __init__(self, raw: bytes | bytearray) -> None:
        self._files: dict[str, str] = {}
        kept, done, at = bytearray(), 0, 0
        while field := _FILE_FIELD.search(raw, at, done + MAX_REQUEST_BYTES - len(kept)):
            at, end = field.end(), raw.find(b'"', field.end())
            if end - at >= _SHORTEST_FILE and raw[end - 1] != ord("\\"):
                stand_in = f"{_STAND_IN}{len(self._files)}"
                self._files[stand_in] = _parse_string(raw[at - 1 : end + 1])
                kept += raw[done:at] + stand_in.encode()
                done = at = end
        if len(kept) + len(raw) - done > MAX_REQUEST_BYTES:
            problem = f"apart from images, the body is past the limit of {MAX_REQUEST_BYTES} bytes"
            raise HttpError(problem, status=413)
        self.rest = bytes(kept + raw[done:])

    def restore(self, value: Any) -> Any:
        """Puts them back into the parsed `rest`."""
        if not self._files:
            return value
        if isinstance(value, dict):
            return {key: self.restore(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        return self._files.get(value, value) if isinstance(value, str) else value


def _parse_string(quoted: bytes | bytearray) -> str:
    try:
        text: str = pydantic_core.from_json(quoted, cache_strings=False)
    except ValueError as error:
        raise HttpError(f"the body is not valid JSON in UTF-8: {error} of an inline file") from None
    return text
