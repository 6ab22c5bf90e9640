"""Runs a decoder that has no head. A text is an ordinary prompt, in pages and the prefix cache."""

from pelton_engine.core.plan import StepPlan
from pelton_engine.core.request import Request
from pelton_engine.runtime.pooling.readout import Gathered, PooledStep, Readout, Share
from pelton_engine.runtime.runner import Runner


class DecoderRunner:
    def __init__(self, runner: Runner, readout: Readout) -> None:
        self.capacity, self.copier = runner.capacity, runner.copier
        self._runner, self._readout = runner, readout
        self._requests: dict[int, Request] = {}  # by slot

    def launch(self, plan: StepPlan) -> PooledStep:
        """What the runner takes for logits is each finished text's last hidden state."""
        self._requests |= {admission.slot: admission.request for admission in plan.admissions}
        self._runner.launch(plan)
        shares = [
            Share(Gathered(self._requests[span.slot]), span.logit_rows, bool(span.logit_rows))
            for span in plan.spans
        ]
        features = self._runner.logits(sum(share.texts for share in shares))
        return PooledStep(features, shares, self._readout)
