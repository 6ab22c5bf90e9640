"""What the front and its loop process say to each other.

The front sends EngineOptions, then lists of commands. The loop answers with a Description or a
StartupError, then a StepReport for every step, and one every beat while it is idle.
If it loses a tensor-parallel rank, it sends an EngineFailure. What it logs travels as LogRecords.
"""

from typing import NamedTuple

from pelton_engine.core.output import Load, StepOutputs
from pelton_engine.core.request import Request

Command = Request | int  # start this request, or cancel the one with this ID


class StepReport(NamedTuple):
    outputs: StepOutputs
    load: Load
