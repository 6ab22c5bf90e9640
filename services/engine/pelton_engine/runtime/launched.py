"""A step that the device is running, and the reading back of its result."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

from torch import Tensor

from pelton_engine.core.plan import StepResult, TokenLogprobs
from pelton_engine.runtime.pending import Proposed
from pelton_engine.runtime.sampling.logprobs import LogprobReport
from pelton_kernels.transfer import Download

# A span, how many alternatives it wants, a token, its log probability, and the likeliest.
_Row = tuple[int, int, int, float, list[int], list[float]]


class Launched:
    def __init__(
        self,
        tokens: Tensor,
        counts: list[int],
        reports: list[LogprobReport],
        prompt_reports: list[LogprobReport],
        proposed: Proposed | None,
    ) -> None:
        """`counts` says how many of `tokens` each span sampled. It checks the `proposed` drafts."""
        self._proposed = proposed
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
        rows, counts = _rows(self._reports, lists), self._counts
        lone = {
            span: value for span, count, _, value, _, _ in rows if not count and counts[span] == 1
        }
        return StepResult(
            [tokens[end - count : end] for count, end in zip(counts, ends, strict=True)],
            _by_span([row for row in rows if row[0] not in lone]),
            _by_span(_rows(self._prompt_reports, lists)),
            lone,
            self._proposed.by_slot if self._proposed else {},
        )


def _rows(reports: list[LogprobReport], lists: Iterator[Any]) -> list[_Row]:
    rows: list[_Row] = []
    for report in reports:
        rows += zip(report.spans, report.alternatives, *islice(lists, 4), strict=True)
    return rows


def _by_span(rows: list[_Row]) -> dict[int, list[TokenLogprobs]]:
    found: dict[int, list[TokenLogprobs]] = {}
    for span, count, token, value, top_ids, top_values in rows:
        if count >= 0:
            entry = TokenLogprobs(token, value, top_ids[:count], top_values[:count])
            found.setdefault(span, []).append(entry)
    return found
