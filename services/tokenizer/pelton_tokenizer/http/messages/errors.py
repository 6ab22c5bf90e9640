"""Errors as Anthropic's clients expect them."""

from typing import Any

from pelton_common.errors import RequestError
from pelton_tokenizer.http.exchange import Style, status_of

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = status_of(error)
    problem = {"type": _TYPES.get(status, "api_error"), "message": error.message}
    return status, {"type": "error", "error": problem}


ANTHROPIC = Style(_describe, typed_events=True)
