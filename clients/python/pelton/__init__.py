"""The Python client of a pelton server.

with pelton.Client("127.0.0.1:50051") as client:
    for piece in client.chat("What is the capital of France?"):
        print(piece.text, end="")
"""

from pelton.client import AsyncClient, Client
from pelton.errors import Error, LaunchError
from pelton.launching import launch
from pelton.many import Result
from pelton.requests import ChatOptions, Options
from pelton.v1.retrieval_pb2 import Ranked
from pelton.v1.text_pb2 import GenerateResponse as Piece

__all__ = [
    "AsyncClient",
    "ChatOptions",
    "Client",
    "Error",
    "LaunchError",
    "Options",
    "Piece",
    "Ranked",
    "Result",
    "launch",
]
