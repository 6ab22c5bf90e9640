"""A step that the device is running, and the reading back of its result."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

from torch import Tensor

from pelton_engine.core.plan import StepResult, TokenLogprobs
from pelton_engine.runtime.sampler import LogprobReport
from pelton_engine.runtime.transfer import Download


class Launched:
    def __init__(
        self,
        tokens: Tensor,
        counts: list[int],
        reports: list[LogprobReport],
        prompt_reports: list[LogprobReport],
    ) -> None:
        """`counts` says how many of `tokens` each span sampled."""
        self._counts = counts
        self._reports = reports
        self._prompt_reports = prompt_reports
        tensors = [t for r in (*reports, *prompt_reports) for t in (r.token_ids, *r.values)]
        self._download = Download([tokens, *tensors])

    def wait(self) -> StepResult:
        return self._result

    @cached_property
    def _result(self) -> StepResult:
        lists = iter(self._download.wait())
        tokens = next(lists)
        ends = accumulate(self._counts)
        return StepResult(
            [tokens[end - count : end] for count, end in zip(self._counts, ends, strict=True)],
            _by_span(self._reports, lists),
            _by_span(self._prompt_reports, lists),
        )


def _by_span(reports: list[LogprobReport], lists: Iterator[Any]) -> dict[int, list[TokenLogprobs]]:
    found: dict[int, list[TokenLogprobs]] = {}
    for report in reports:
        rows = zip(report.spans, report.alternatives, *islice(lists, 4), strict=True)
        for span, count, token, value, top_ids, top_values in rows:
            if count >= 0:
                entry = TokenLogprobs(token, value, top_ids[:count], top_values[:count])
                found.setdefault(span, []).append(entry)
    return found
