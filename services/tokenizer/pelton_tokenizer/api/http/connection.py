"""uvicorn's HTTP/1.1 connection, with bounds on what a client can make it hold or wait for.

uvicorn's other parser, h11, bounds headers itself. But it has no deadlines, it too misses a
hang-up behind a pipelined request, and it parses in Python, where a body can hold the loop.
"""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from pelton_tokenizer import limits
from pelton_tokenizer.api.http.exchange import HttpError, describe_error
from pelton_tokenizer.api.http.json_parts import json_parts
from pelton_tokenizer.telemetry.refusals import note_refusal

_LINGER_SECONDS = 5.0  # closing with data unread would reset the connection, and lose the refusal


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unanswered: list[RequestResponseCycle] = []
        self._header_bytes = 0  # received since the end of the last headers, or piece of a body
        self._pipelined_bytes = 0
        self._due: float | None = None  # when the request that is being read must have moved on
        self._timer: asyncio.TimerHandle | None = None
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        close = self.timeout_keep_alive_handler  # uvicorn times only the waits after a reply
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, close)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._unset_keepalive_if_required()
        self._abandon_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._refused:
            room = limits.MAX_HEADER_BYTES - self._header_bytes
            if not room:
                self._refuse(431, f"the headers pass the limit of {limits.MAX_HEADER_BYTES} bytes")
            elif self._pipelined_bytes > limits.MAX_REQUEST_BYTES:
                self._refuse(400, "too much is pipelined")
            else:
                data = self._parse(data[:room]) + data[room:]
        if self.pipeline:
            self.flow.resume_reading()  # or a hang-up would go unnoticed

    def on_message_begin(self) -> None:
        self._await_more()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= limits.MAX_PIPELINED:
            raise ValueError("too much is pipelined")
        self._await_more()
        super().on_headers_complete()
        self._unanswered = [c for c in (*self._unanswered, self.cycle) if not c.response_complete]

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self.cycle.response_complete:  # what follows a refusal gains no time
            self._await_more()
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes, self._due = 0, None
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Return what must be parsed again."""
        self._header_bytes += len(data)
        self._pipelined_bytes = self._pipelined_bytes + len(data) if self.pipeline else 0
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() != b"CONNECT":
                return self._decline_upgrade() + data[int(upgrade.args[0]) :]
            self._refuse(405, "this is no proxy")
        except httptools.HttpParserError as error:
            self._refuse(400, f"the request is not valid HTTP/1.1: {error}")
        return b""

    def _decline_upgrade(self) -> bytes:
        """The parser takes what follows for another protocol. Return a head that offers none."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s:%s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    def _await_more(self) -> None:
        self._unset_keepalive_if_required()
        self._due = self.loop.time() + limits.MAX_READ_SECONDS
        if self._timer is None:
            self._timer = self.loop.call_at(self._due, self._check_deadline, self._due)

    def _check_deadline(self, was_due: float) -> None:
        self._timer = None
        if self._due == was_due:
            seconds = limits.MAX_READ_SECONDS
            self._refuse(408, f"the headers, or more of the body, did not come in {seconds:g} s")
        elif self._due is not None:
            self._timer = self.loop.call_at(self._due, self._check_deadline, self._due)

    def _refuse(self, status: int, problem: str) -> None:
        self._refused, self._due = True, None
        error = HttpError(problem, status=status)
        note_refusal("http", "", error)
        waiting = [cycle for cycle in self._unanswered if not cycle.response_complete]
        self._abandon_requests()
        if any(cycle.response_started or not cycle.more_body for cycle in waiting):
            self.transport.abort()  # a reply now would be taken for an earlier request's
            return
        body = "".join(json_parts(describe_error(error)[1])).encode()
        headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
        self.transport.write(STATUS_LINE[status] + headers % len(body) + b"\r\n\r\n" + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last request, which may be waiting behind the one that runs."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
