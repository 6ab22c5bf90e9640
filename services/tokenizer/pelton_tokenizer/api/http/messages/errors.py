"""Errors as Anthropic's clients expect them."""

from typing import Any

from pelton_common.errors import RequestError
from pelton_tokenizer.api.http.exchange import Style, status_of

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ThreadRefusal(RequestError):
    """The SDK's tool runner asks for a thread by default, and on this error goes on without."""

    def __init__(self) -> None:
        super().__init__("thread is not supported: pelton keeps no state, so send every message")


def _describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = status_of(error)
    problem: dict[str, Any] = {"type": _TYPES.get(status, "api_error"), "message": error.message}
    if isinstance(error, ThreadRefusal):
        problem["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": problem}


ANTHROPIC = Style(_describe, typed_events=True)
