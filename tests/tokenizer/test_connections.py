"""HTTP as it is on the wire: what a connection may hold, how long it may wait, what it may ask."""

import asyncio
import json
import socket
import struct
from contextlib import suppress
from http.client import HTTPResponse

import pytest
import uvloop

from pelton_tokenizer import limits
from pelton_tokenizer.api.http.exchange import Exchange, Style
from pelton_tokenizer.api.http.server import HttpServer
from pelton_tokenizer.options import TokenizerOptions
from tests.server import TIMEOUT, free_port, wait_for

HEALTH = b"GET /health HTTP/1.1\r\nhost: h\r\n\r\n"
UPGRADE = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"


@pytest.fixture
def wire(scripted_server):
    with socket.create_connection(("127.0.0.1", scripted_server.ports[1]), TIMEOUT) as connection:
        yield connection


def post(headers="", chunked=False, **body):
    content = json.dumps({"prompt": "hi", **body})
    framing = f"content-length: {len(content)}"
    if chunked:
        framing, content = (
            "transfer-encoding: chunked",
            f"{len(content):x}\r\n{content}\r\n0\r\n\r\n",
        )
    return (
        f"POST /v1/completions HTTP/1.1\r\nhost: h\r\n{headers}{framing}\r\n\r\n{content}".encode()
    )


def reply_on(wire):
    response = HTTPResponse(wire)
    response.begin()
    return response.status, json.loads(response.read())


def test_headers_may_be_large_up_to_the_limit(wire):
    def padded(size):
        return HEALTH.replace(b"h\r\n", b"h" * (size - len(HEALTH) + 1) + b"\r\n")

    for _ in range(2):
        wire.sendall(padded(limits.MAX_HEADER_BYTES))
        assert reply_on(wire)[0] == 200
    wire.sendall(padded(limits.MAX_HEADER_BYTES + 1))
    status, body = reply_on(wire)
    assert status == 431 and str(limits.MAX_HEADER_BYTES) in body["error"]["message"]


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"GET /", b"a"),
        (b"GET / HTTP/1.1\r\nx: ", b"a"),
        (b"GET / HTTP/1.1\r\n", b"x:y\r\n"),
        (post(chunked=True)[:-2] + b"trailer: ", b"a"),
    ],
    ids=["path", "one header", "many headers", "trailer"],
)
def test_no_part_of_a_head_grows_without_bound(wire, start, filler):
    wire.sendall(start + filler * (4 << 20))
    assert reply_on(wire)[0] == 431


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_a_request_that_offers_an_upgrade_is_served_as_it_is(wire, chunked, piece):
    request = post(UPGRADE, chunked, prompt="one two", echo=True)
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(2):
        for start in range(0, len(request), piece):
            wire.sendall(request[start : start + piece])
        status, body = reply_on(wire)
        assert (status, body["choices"][0]["text"]) == (200, "one two")


@pytest.mark.parametrize(
    ("request_bytes", "status"), [(b"hello\r\n\r\n", 400), (b"CONNECT h:1 HTTP/1.1\r\n\r\n", 405)]
)
def test_what_is_no_request_is_refused_in_json(wire, request_bytes, status):
    wire.sendall(request_bytes)
    got, body = reply_on(wire)
    assert got == status and body["error"]["message"]


def test_pipelined_requests_are_answered_in_order(wire):
    wire.sendall(post() + HEALTH + post("connection: close\r\n", n=0))
    replies = wire.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"200", b"400"]


@pytest.mark.parametrize("behind", [HEALTH, post(user="u" * 300_000)], ids=["small", "large"])
@pytest.mark.parametrize("reset", [False, True])
def test_hanging_up_behind_a_pipelined_request_cancels_the_first(
    scripted_server, wire, behind, reset
):
    script = scripted_server.engine.script([70] * 9, pause_after=1)
    wire.sendall(post(cache_salt=script.salt) + behind)
    wait_for(lambda: script.running == 1)
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    wire.close()
    wait_for(lambda: script.running == 0, 20)


@pytest.mark.parametrize(
    "behind",
    [HEALTH * (limits.MAX_PIPELINED + 1), post(user="u" * 5_000_000) * 2],
    ids=["many", "large"],
)
def test_pipelining_without_bound_ends_the_connection(scripted_server, wire, behind):
    script = scripted_server.engine.script([70] * 9, pause_after=1)
    wire.sendall(post(cache_salt=script.salt))
    wait_for(lambda: script.running == 1)
    with suppress(ConnectionError):
        wire.sendall(behind)
    wait_for(lambda: script.running == 0, 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pieces", "status"),
    [
        ([HEALTH[:9]], b"408"),
        ([HEALTH[:-2], *[b"x:y\r\n"] * 30], b"408"),
        ([post()[:-1]], b"408"),
        ([post()[:-16], *(bytes([byte]) for byte in post()[-16:])], b"200"),
    ],
    ids=["stalled headers", "trickled headers", "stalled body", "slow body and slow reply"],
)
def test_headers_and_a_pause_in_the_body_have_a_deadline(monkeypatch, pieces, status):
    monkeypatch.setattr(limits, "MAX_READ_SECONDS", 0.7)

    async def answer_slowly(exchange):
        await exchange.read_body()
        await asyncio.sleep(0.8)
        await exchange.send_json({})

    async def app(scope, receive, send):
        await Exchange(scope, receive, send, Style()).handle(answer_slowly)

    async def talk():
        options = TokenizerOptions("", http_port=free_port())
        server = HttpServer(app, options.host, options.http_port, options.access)
        serving = asyncio.create_task(server.run())
        reader, writer = await asyncio.open_connection(options.host, options.http_port)
        reply = asyncio.create_task(reader.readline())
        for piece in pieces:
            writer.write(piece)
            if (await asyncio.wait([reply], timeout=0.06))[0]:
                break
        else:
            assert len(pieces) < 30, "headers that trickle in must gain no time"
        line = await asyncio.wait_for(reply, TIMEOUT)
        writer.close()
        server.stop(1)
        await serving
        return line

    assert uvloop.run(talk()).split()[1] == status
