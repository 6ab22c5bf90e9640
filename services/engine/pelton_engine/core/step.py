"""The scheduler's record of one step."""

from pelton_engine.core.output import Started
from pelton_engine.core.plan import NO_PROPOSALS, Admission, Span
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.vision.tower import Encode


class PlannedStep:
    """A plan in the making, then the record that its result is read against."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.sequences: list[Sequence] = []  # one per span
        self.admissions: list[Admission] = []
        self.started: list[Started] = []
        self.drafted: list[int] = []  # the spans that end in a draft
        self.encodes: list[Encode] = []
        self.proposals = NO_PROPOSALS
        self.budget = 0  # tokens left
        self.prefilled_tokens = 0
        self.preempted = False

    @property
    def works_on_prompts(self) -> bool:
        return bool(self.prefilled_tokens or self.encodes)

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)
