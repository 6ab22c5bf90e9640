"""One HTTP request and its reply: the size limit, hang-ups, events and errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from pelton_common.errors import Code, RequestError
from pelton_tokenizer.api.http.json_parts import json_parts
from pelton_tokenizer.limits import MAX_REQUEST_BYTES, ContextOverflow
from pelton_tokenizer.telemetry.record import request_id
from pelton_tokenizer.telemetry.refusals import note_refusal

_BLOCK_CHARS = 64 << 10  # a few milliseconds of rendering
# Between blocks. A loop that never sleeps keeps the GIL from gRPC's thread, and so stalls streams.
_PAUSE_SECONDS = 0.001
_EVENT_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_STATUS_AND_TYPE = {
    Code.INVALID_ARGUMENT: (400, "invalid_request_error"),
    Code.FAILED_PRECONDITION: (400, "invalid_request_error"),
    Code.UNIMPLEMENTED: (400, "invalid_request_error"),
    Code.UNAUTHENTICATED: (401, "authentication_error"),
    Code.PERMISSION_DENIED: (403, "permission_error"),
    Code.NOT_FOUND: (404, "not_found_error"),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    Code.UNAVAILABLE: (503, "server_error"),
}
_SERVER_ERROR = (500, "server_error")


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


def status_of(error: RequestError) -> int:
    own = error.status if isinstance(error, HttpError) else None
    return own or _STATUS_AND_TYPE.get(error.code, _SERVER_ERROR)[0]


def describe_error(error: RequestError) -> tuple[int, dict[str, Any]]:
    """The status and the body that OpenAI's clients expect."""
    status, kind = status_of(error), _STATUS_AND_TYPE.get(error.code, _SERVER_ERROR)[1]
    message, param, code = error.message, None, error.code.name.lower()
    if isinstance(error, HttpError):
        param = error.param
    elif isinstance(error, ContextOverflow):
        message = f"This model's maximum context length is {error.context} tokens, and {message}"
        code = "context_length_exceeded"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Style(NamedTuple):
    """How a dialect words errors and frames events."""

    describe_error: Callable[[RequestError], tuple[int, dict[str, Any]]] = describe_error
    typed_events: bool = False  # each is named for its `type`; if not, [DONE] ends the stream


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, style: Style) -> None:
        self.headers = Headers(scope=scope)
        self.id = request_id(self.headers.get("x-request-id", ""))
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.path: str = scope["path"]
        self.reply_headers: dict[str, str] = {}
        self.logs_refusal = True
        self.held = ExitStack()  # closed once it has been answered
        self.failure_events: Callable[[RequestError, Any], Iterable[Any]] | None = None
        self._query_string: bytes = scope["query_string"]
        self._style = style
        self._written_at = time.monotonic()
        self._receive = receive
        self._send = send
        self._streaming = self._started = False
        self._watcher: asyncio.Task[None] | None = None

    @property
    def query(self) -> QueryParams:
        return QueryParams(self._query_string)

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._written_at

    async def handle(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        try:
            await handler(self)
        except RequestError as error:
            if self.logs_refusal:
                note_refusal("http", self.path, error, self.id)
            await self._send_error(error)
        except asyncio.CancelledError:
            await self._send_error(RequestError("the call was cancelled", Code.UNAVAILABLE))
        except Exception:
            await self._send_error(RequestError("internal error: see the log", Code.INTERNAL))
            raise
        finally:
            self.held.close()
            if self._watcher is not None:
                self._watcher.cancel()

    async def read_body(
        self, limit: int = MAX_REQUEST_BYTES, count: Callable[[int], None] = lambda _: None
    ) -> bytearray:
        """From here on, a client that hangs up cancels the handler. `count` hears of bytes."""
        body, more = bytearray(), True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            body += (piece := message.get("body", b""))
            count(len(piece))
            more = message.get("more_body", False)
            if len(body) > limit:
                raise HttpError(f"the body is larger than the limit of {limit} bytes", status=413)
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(asyncio.current_task()))
        return body

    async def send(self, body: bytes, content_type: str, status: int = 200) -> None:
        await self._start(status, {"content-type": content_type, "content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_json(self, content: Any, status: int = 200) -> None:
        """An iterator in `content` is an array, rendered only as fast as the client reads."""
        for block, last in _blocks(json_parts(content)):
            if not self._started:
                length = {"content-length": str(len(block))} if last else {}
                await self._start(status, {"content-type": "application/json", **length})
            await self._write(block, last=last)
            if not last:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def send_events(self, events: Iterable[Any], *, last: bool = False) -> None:
        """The status line goes with the first event, so a refusal before it is an HTTP error."""
        if not self._streaming:
            self._streaming = True
            await self._start(200, _EVENT_HEADERS)
        for block, last_block in _blocks(_event_parts(events, last, self._style.typed_events)):
            await self._write(block, last=last and last_block)
            if not last_block:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _cancel_on_hang_up(self, handler: asyncio.Task[Any] | None) -> None:
        await self._receive()  # after the body, the only message left is the disconnect
        if handler is not None:
            handler.cancel()

    async def _send_error(self, error: RequestError) -> None:
        status, body = self._style.describe_error(error)
        if self._streaming and self.failure_events:
            await self.send_events(self.failure_events(error, body), last=True)
        elif not self._started:  # else the reply stays unfinished, which the client sees
            await self.send_json(body, status)

    async def _start(self, status: int, given: dict[str, str]) -> None:
        self._started = True
        headers = {**given, **self.reply_headers, "x-request-id": self.id}
        if status in (429, 503):
            headers["retry-after"] = "1"
        elif status == 401:
            headers["www-authenticate"] = "Bearer"
        raw = Headers(headers).raw
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, body: bytes, *, last: bool) -> None:
        if body:
            self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _event_parts(events: Iterable[Any], last: bool, typed: bool) -> Iterator[str]:
    for event in events:
        yield f"event: {event['type']}\ndata: " if typed else "data: "
        yield from json_parts(event)
        yield "\n\n"
    if last and not typed:
        yield "data: [DONE]\n\n"


def _blocks(parts: Iterable[str]) -> Iterator[tuple[bytes, bool]]:
    """The parts, joined into what is worth one write, and whether that is the last."""
    block = ""
    for part in parts:
        if len(block) > _BLOCK_CHARS:
            yield block.encode(), False
            block = ""
        block += part
    yield block.encode(), True
