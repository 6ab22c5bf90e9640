"""Steps made up for a runner alone, with no scheduler, and their timing."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple, cast

import torch

from pelton_cli.options import flags
from pelton_common.checkpoint import find_checkpoint
from pelton_engine.core.cache.pool import pages_for
from pelton_engine.core.cache.state import EMPTY, StateSteps
from pelton_engine.core.plan import PAGE_TOKENS, Admission, Span, StepPlan
from pelton_engine.core.request import Request, Sampling
from pelton_engine.engine import Engine
from pelton_engine.model.families import read_spec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.runner import Runner

GREEDY = Sampling(temperature=0)


class StepCase(NamedTuple):
    contexts: list[int]  # each sequence's cached tokens
    new: int = 1
    sampling: Sampling = GREEDY
    shared: int = 0  # of the cached tokens, among each run of `sharers` sequences
    sharers: int = 1
    drafts: bool = False  # whether every new token needs logits


class StepBench:
    def __init__(self, options: EngineOptions) -> None:
        if not torch.cuda.is_available():
            raise SystemExit("this benchmark needs a GPU")
        self.spec = read_spec(find_checkpoint(options.model)).within(options.max_context)
        if any(attention.window for attention in self.spec.attentions.values()):
            raise SystemExit("this benchmark lays out no windows; set --max-context within them")
        self._runner = cast(Runner, Engine(options).runner)
        for layer in self._runner.kv:
            layer.copy_(torch.randn(layer.shape[1:], device="cuda"))

    def launcher(self, case: StepCase) -> Callable[[], object] | None:
        """It launches the step again and again. None if the runner has no room for it."""
        first, capacity = _plan_step(case), self._runner.capacity
        last = first.spans[-1]
        if (
            last.new_pages[-1] >= capacity.pages
            or last.start + case.new >= capacity.max_context
            or len(first.spans) > capacity.slots
            or sum(span.logit_rows for span in first.spans) > (capacity.sampled_rows or 0)
        ):
            return None
        groups = [_lay_out_states(first.spans)] if self.spec.recurrent_mixers else []
        self._runner.launch(replace(first, groups=groups)).wait()
        spans = [span._replace(new_pages=()) for span in first.spans]
        return partial(self._runner.launch, StepPlan(1, spans, groups=groups))


def parse_engine_options(
    parser: argparse.ArgumentParser,
) -> tuple[argparse.Namespace, EngineOptions]:
    flags.add_flags(parser, flags.MODEL + flags.ENGINE)
    parser.set_defaults(speculate="off")
    args = flags.parse(parser, None)
    return args, flags.options_from(args, EngineOptions)


def seconds_per_step(launch: Callable[[], object], repeats: int = 20) -> float:
    """The host's time counts where it is the longer."""
    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _plan_step(case: StepCase) -> StepPlan:
    pages, spans, admissions = count(), [], []
    logit_rows = case.new if case.drafts else 1
    for slot, context in enumerate(case.contexts):
        if slot % case.sharers == 0:
            prefix = list(islice(pages, case.shared // PAGE_TOKENS))
        owned = prefix + list(islice(pages, pages_for(context + case.new) - len(prefix)))
        tokens = torch.randint(1000, (case.new,)).tolist()
        spans.append(Span(slot, context, tokens, owned, logit_rows))
        request = Request(slot, range(context + case.new - logit_rows + 1), 8, case.sampling)
        admissions.append(Admission(slot, request, ()))
    return StepPlan(0, spans, admissions)


def _lay_out_states(spans: Sequence[Span]) -> StateSteps:
    """Each slot has its own state, half a page behind. A prompt saves it, and a decode does not."""
    bases = [max(0, span.start - PAGE_TOKENS // 2) for span in spans]
    sources = [span.slot if span.start else EMPTY for span in spans]
    saves = [
        (index, len(span.tokens) // PAGE_TOKENS * PAGE_TOKENS, span.slot)
        for index, span in enumerate(spans)
        if not span.start
    ]
    return StateSteps(bases, sources, saves)
