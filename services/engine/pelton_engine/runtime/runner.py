"""Runs step plans on the device. Launching a step only enqueues it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import Capacity, StepPlan
from pelton_engine.grammar.client import Grammars
from pelton_engine.runtime.batch import BlockTables
from pelton_engine.runtime.cache.store import Store
from pelton_engine.runtime.eager import EagerRunner
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.graphs import Graphs
from pelton_engine.runtime.launched import Launched
from pelton_engine.runtime.sampling.processors import LogitsProcessors
from pelton_engine.runtime.sampling.sampler import LogprobReport, Sampler
from pelton_engine.runtime.updater import LocalUpdater
from pelton_kernels.types import Ints


class Facts(NamedTuple):
    """What the start-up lines say of a runner."""

    device_name: str
    dtype_name: str
    repeatable: bool
    notes: list[str]


class Runner:
    """`startup.start_runner` makes one, and gives it its graphs, capacity and updater."""

    capacity: Capacity
    graphs: Graphs
    updater: LocalUpdater

    def __init__(
        self,
        forward: Forward,
        stores: Sequence[Store],
        context: int,
        grammars: Grammars,
        facts: Facts,
    ) -> None:
        self.stores = stores
        self.device_name, self.dtype_name, self.repeatable, self.notes = facts
        self.grammars = grammars
        slots, device = len(forward.last_tokens), forward.last_tokens.device
        self.tables = BlockTables(slots, context, device)
        self._forward = forward
        self._sampler = Sampler(forward.ops, slots)
        self._processors = LogitsProcessors(
            forward.ops, grammars, forward.last_tokens, forward.tokenizer_size, context
        )
        self.on_admission = [self._sampler.admit, self._processors.admit]
        self._eager = EagerRunner(forward, self._sampler, self.tables.on_device, stores)

    @property
    def kv(self) -> list[Tensor]:
        """Each layer's pool of pages, if it has one."""
        return [kept for kept in self._forward.kv if isinstance(kept, Tensor)]

    def launch(self, plan: StepPlan) -> Launched:
        for admission in plan.admissions:
            for admit in self.on_admission:
                admit(admission)
        self._processors.expect(plan.drafted)
        rows = self.tables.lay_out(plan)
        for store, laid_out in zip(self.stores, plan.groups, strict=True):
            store.begin(laid_out, rows)
        indices, wanted = rows.wanted()
        scored = self._sampler.is_scored(wanted)
        slots, spans = wanted.slots[~scored], wanted.span_of_row()[~scored]
        settings = self._sampler.settings(slots, wanted.positions[~scored])
        scores: list[LogprobReport] = []
        if scored.any() or not self.graphs.replay(rows, indices, wanted, settings):
            scores = self._eager.run(rows, indices, wanted, scored, settings)
        chosen, reports = self._forward.chosen[: len(slots)], self._finish(slots, spans, settings)
        counts = np.bincount(spans, minlength=len(plan.spans))
        return Launched(chosen, counts.tolist(), reports, scores)

    def _finish(self, slots: Ints, spans: Ints, settings: Ints) -> list[LogprobReport]:
        """What only some requests need after the plain sample."""
        if not len(slots):
            return []
        logits, chosen = self._forward.logits[: len(slots)], self._forward.chosen[: len(slots)]
        self._processors.resample(logits, slots, settings, chosen)
        logits = logits[:, : self._forward.vocab_size]
        return self._sampler.report(logits, chosen, slots, spans, prompt=False)
