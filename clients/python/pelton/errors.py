"""What the client raises."""

import grpc

ADDRESS_CURE = "give the HOST:PORT that `pelton serve` prints beside gRPC"


class Error(Exception):
    """A call failed. `code` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class LaunchError(Exception):
    """A server did not start. The message has the cause and the cure."""


def translated(failure: grpc.RpcError) -> Error:
    """A server has three ports, and gRPC's own words for the two wrong ones help no one."""
    code, message = failure.code(), failure.details() or ""
    if code is grpc.StatusCode.UNIMPLEMENTED and message.startswith("Method not found"):
        message = f"this port is the engine's, or another service's: {ADDRESS_CURE}"
    elif code is grpc.StatusCode.UNAVAILABLE and "http1.x server" in message:
        message = f"this port speaks HTTP: {ADDRESS_CURE}"
    return Error(code, message)
