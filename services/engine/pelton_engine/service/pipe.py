"""What the frontend and its loop process say to each other.

The frontend sends EngineOptions and the journal's Changes, then lists of commands. The loop beats
while it loads, and answers with a Description or a StartupError. It then sends a StepReport for
every step, and one every beat while it is idle. Each Ask gets an Answer, with Progress before it
if it takes long. If the loop loses a tensor-parallel rank, it sends an EngineFailure. What it logs
travels as LogRecords.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.output import Load, StepOutputs
from pelton_engine.core.request import Request
from pelton_engine.core.served import ControlCommand, Served


class Check(NamedTuple):
    """Reads and checks a change beside the steps. Its answer is what would then be served."""

    command: ControlCommand


@dataclass(frozen=True, slots=True)
class Commit:
    """Makes the change that was last checked."""


@dataclass(frozen=True, slots=True)
class Discard:
    """Lets go of that change's files."""


Errand = Check | Commit | Discard | ControlCommand


class Ask(NamedTuple):
    ticket: int
    errand: Errand


class PixelPiece(NamedTuple):
    """Of an image, which later requests name by its digest."""

    digest: bytes
    offset: int
    data: bytes


class DropPixels(NamedTuple):
    digests: list[bytes]


Command = Request | int | Ask | PixelPiece | DropPixels  # an int cancels the request with that ID


class Answer(NamedTuple):
    ticket: int
    outcome: Served | InvalidRequest


@dataclass(frozen=True, slots=True)
class Progress:
    """Another tensor has been read."""


class StepReport(NamedTuple):
    outputs: StepOutputs
    load: Load
