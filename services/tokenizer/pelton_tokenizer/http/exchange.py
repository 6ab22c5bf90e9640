"""One HTTP request and its reply: the size limit, hang-ups, events, and errors as OpenAI's."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from pelton_common.errors import Code, RequestError
from pelton_tokenizer.limits import MAX_REQUEST_BYTES
from pelton_tokenizer.record import request_id

# ASCII only: some clients also end a line at U+2028, which would let text forge an event.
JSON = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=True)

_STATUS_AND_TYPE = {
    Code.INVALID_ARGUMENT: (400, "invalid_request_error"),
    Code.FAILED_PRECONDITION: (400, "invalid_request_error"),
    Code.UNIMPLEMENTED: (400, "invalid_request_error"),
    Code.UNAUTHENTICATED: (401, "authentication_error"),
    Code.NOT_FOUND: (404, "not_found_error"),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    Code.UNAVAILABLE: (503, "server_error"),
}


class HttpError(RequestError):
    """A refusal that names a field of the body, or has a status of its own."""

    def __init__(
        self,
        message: str,
        code: Code = Code.INVALID_ARGUMENT,
        *,
        param: str | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(message, code)
        self.param = param
        self.status = status


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers = Headers(scope=scope)
        self.id = request_id(self.headers.get("x-request-id", ""))
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self._receive = receive
        self._send = send
        self._streaming = False
        self._watcher: asyncio.Task[None] | None = None

    async def handle(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        try:
            await handler(self)
        except RequestError as error:
            await self._send_error(error)
        except asyncio.CancelledError:
            await self._send_error(RequestError("the call was cancelled", Code.UNAVAILABLE))
        except Exception:
            await self._send_error(RequestError("internal error: see the log", Code.INTERNAL))
            raise
        finally:
            if self._watcher is not None:
                self._watcher.cancel()

    async def read_body(self) -> bytes:
        """From here on, a client that hangs up cancels the handler."""
        body, more = bytearray(), True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_REQUEST_BYTES:
                raise HttpError(
                    f"the body is larger than the limit of {MAX_REQUEST_BYTES} bytes",
                    Code.RESOURCE_EXHAUSTED,
                    status=413,
                )
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(asyncio.current_task()))
        return bytes(body)

    async def send(self, body: bytes, content_type: str, status: int = 200) -> None:
        await self._start(status, content_type, {"content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_json(self, content: Any, status: int = 200) -> None:
        await self.send(JSON.encode(content).encode(), "application/json", status)

    async def send_events(self, events: Iterable[str], *, last: bool = False) -> None:
        """The status line goes with the first event, so a refusal before it is an HTTP error."""
        if not self._streaming:
            self._streaming = True
            unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            await self._start(200, "text/event-stream", unbuffered)
        text = "".join(f"data: {event}\n\n" for event in events)
        await self._write((text + "data: [DONE]\n\n" if last else text).encode(), last=last)

    async def _cancel_on_hang_up(self, handler: asyncio.Task[Any] | None) -> None:
        await self._receive()  # after the body, the only message left is the disconnect
        if handler is not None:
            handler.cancel()

    async def _send_error(self, error: RequestError) -> None:
        status, kind = _STATUS_AND_TYPE.get(error.code, (500, "server_error"))
        param = None
        if isinstance(error, HttpError):
            status, param = error.status or status, error.param
        code = error.code.name.lower()
        body = {"error": {"message": error.message, "type": kind, "param": param, "code": code}}
        if self._streaming:
            await self.send_events([JSON.encode(body)], last=True)
        else:
            await self.send_json(body, status)

    async def _start(self, status: int, content_type: str, extra: dict[str, str]) -> None:
        headers = {"content-type": content_type, "x-request-id": self.id, **extra}
        if status in (429, 503):
            headers["retry-after"] = "1"
        elif status == 401:
            headers["www-authenticate"] = "Bearer"
        raw = Headers(headers).raw
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, body: bytes, *, last: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
