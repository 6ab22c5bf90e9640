"""Calls to a running server over plain HTTP and gRPC, with strict reading of the replies."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import pelton
from tests.server import TIMEOUT

CHANGES = {
    "/update_weights": {"weight_dir": "step-1"},
    "/v1/load_lora_adapter": {"lora_name": "new", "lora_path": "here"},
    "/v1/unload_lora_adapter": {"lora_name": "new"},
    "/pause": b"",
    "/resume": b"",
}


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def events(self):
        """Split as the most eager client splits lines."""
        lines = list(filter(None, self.text.splitlines()))
        if lines[0].startswith("event: "):
            events = [strict_json(line.removeprefix("data: ")) for line in lines[1::2]]
            assert lines[::2] == [f"event: {event['type']}" for event in events]
            return events
        assert lines.pop() == "data: [DONE]" and all(line.startswith("data: ") for line in lines)
        return [strict_json(line.removeprefix("data: ")) for line in lines]

    @property
    def refusal(self):
        assert self.status == 400, self.text
        return self.json["error"]["message"]


def send(server, path, body=None, headers=None):
    """Returns the connection, with the reply unread."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=TIMEOUT)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def fetch(server, path, body=None, headers=None):
    with closing(send(server, path, body, headers)) as connection:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def complete(server, prompt="hi", **body):
    return fetch(server, "/v1/completions", {"prompt": prompt, **body})


def chat(server, content="hi", **body):
    messages = [{"role": "user", "content": content}]
    return fetch(server, "/v1/chat/completions", {"messages": messages, **body})


def joined(pieces):
    """One completion's pieces as one, which must end exactly once."""
    pieces, whole = list(pieces), pelton.Piece()
    assert [piece.HasField("end") for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    return whole


def failure(pieces):
    with pytest.raises(pelton.Error) as caught:
        list(pieces)
    return caught.value


def refusal(pieces):
    with pytest.raises(pelton.Error) as caught:
        next(pieces)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT, caught.value
    return caught.value.message


def is_serving(address, service=""):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=TIMEOUT)
        except grpc.RpcError:
            return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING
