"""The scheduler's record of one step."""

from pelton_engine.core.output import Started
from pelton_engine.core.plan import NO_PROPOSALS, Admission, Span
from pelton_engine.core.sequence import Sequence


class PlannedStep:
    """A plan in the making, then the record that its result is read against."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.sequences: list[Sequence] = []  # one per span
        self.admissions: list[Admission] = []
        self.started: list[Started] = []
        self.drafted: list[int] = []  # the spans that end in a draft
        self.proposals = NO_PROPOSALS
        self.budget = 0  # tokens left
        self.prefilled_tokens = 0
        self.preempted = False

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)
