"""What the frontend and its loop process say to each other.

The frontend sends EngineOptions, then lists of commands. The loop answers with a Description or a
StartupError, then a StepReport for every step, and one every beat while it is idle.
Each control command gets an Answer, in order.
If it loses a tensor-parallel rank, it sends an EngineFailure. What it logs travels as LogRecords.
"""

from typing import NamedTuple

from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.output import Load, StepOutputs
from pelton_engine.core.request import Request
from pelton_engine.core.served import ControlCommand, Served

Command = Request | int | ControlCommand  # an int cancels the request with that ID


class Answer(NamedTuple):
    outcome: Served | InvalidRequest


class StepReport(NamedTuple):
    outputs: StepOutputs
    load: Load
