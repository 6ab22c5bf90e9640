"""The failures that users are told about. Standard library only."""

from enum import IntEnum


class StartupError(Exception):
    """A service cannot start. The message is one line with the cause and the cure."""


class CheckpointError(StartupError):
    """A checkpoint cannot be used. The message names the file."""


class EngineFailure(Exception):
    """The engine's loop, or one of its ranks, died or hung. The message is one line."""


class Code(IntEnum):
    """The gRPC status codes that a request can end with."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RequestError(Exception):
    """One request fails. The message names the field, the value given and the limit."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.cause = ""  # for the log, if the message cannot be cut down to one
