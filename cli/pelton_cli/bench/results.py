"""Timings as rates and percentiles, and those as the lines of a table."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from pelton_cli.bench.repeatability import Verdict
from pelton_cli.bench.workloads import Timing, Workload

Result = dict[str, Any]  # of one workload, as the JSON file holds it

_LATENCIES = {"first_token_ms": "first token", "per_token_ms": "per token", "request_ms": "request"}
_NAME_WIDTH, _WIDTH = 16, 9


def summarize(workload: Workload, runs: Sequence[Sequence[Timing]]) -> Result:
    """Rates are the median of the runs'. Percentiles are over the requests of all runs."""
    totals = [_totals(run) for run in runs]
    timings = [timing for run in runs for timing in run]
    return {
        "requests": len(workload.lengths),
        "input_tokens_per_second": _median_rate(totals, "input_tokens"),
        "output_tokens_per_second": _median_rate(totals, "output_tokens"),
        "first_token_ms": _percentiles([t.first_token - t.sent for t in timings]),
        "per_token_ms": _percentiles(
            [(t.ended - t.first_token) / (t.tokens - 1) for t in timings if t.tokens > 1]
        ),
        "request_ms": _percentiles([t.ended - t.sent for t in timings]),
        "output_tokens_asked": workload.output_tokens,
        "runs": totals,
    }


def _totals(run: Sequence[Timing]) -> dict[str, float]:
    return {
        "seconds": max(timing.ended for timing in run) - min(timing.sent for timing in run),
        "input_tokens": sum(timing.prompt_tokens for timing in run),
        "output_tokens": sum(timing.tokens for timing in run),
    }


def _median_rate(totals: Sequence[dict[str, float]], tokens: str) -> float:
    return statistics.median(run[tokens] / run["seconds"] for run in totals)


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """By nearest rank, so each is a time that some request took."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    return {f"p{p}": 1000 * ordered[math.ceil(len(ordered) * p / 100) - 1] for p in (50, 90, 99)}


def heading() -> str:
    groups = ["tokens a second", *(f"{title}, ms" for title in _LATENCIES.values())]
    above = " " * (_NAME_WIDTH + _WIDTH) + "".join(title.rjust(2 * _WIDTH) for title in groups)
    columns = ["requests", "input", "output", *["p50", "p99"] * len(_LATENCIES)]
    return f"{above}\n{_line('workload', columns)}"


def row(name: str, result: Result) -> str:
    for outcome in ("skipped", "failed"):
        if outcome in result:
            return f"{name:<{_NAME_WIDTH}}{outcome}: {result[outcome]}"
    cells = [str(result["requests"])]
    cells += [number(result[f"{side}_tokens_per_second"]) for side in ("input", "output")]
    for latency in _LATENCIES:
        cells += [number(result[latency][p]) if result[latency] else "-" for p in ("p50", "p99")]
    received = sum(run["output_tokens"] for run in result["runs"])
    asked = result["output_tokens_asked"] * len(result["runs"])
    if received < asked:
        cells.append(f"  ended early: {received:,} of {asked:,} tokens")
    return _line(name, cells)


def _line(name: str, cells: Sequence[str]) -> str:
    return name.ljust(_NAME_WIDTH) + "".join(f" {cell:>{_WIDTH - 1}}" for cell in cells)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def describe(verdict: Verdict) -> str:
    tried = f"{verdict.requests} requests, alone and then among {verdict.beside} others"
    if not verdict.same:
        changed = f"{verdict.other_text} changed their text"
        if verdict.other_logprobs is not None:
            changed += f" and {verdict.other_logprobs} their log probabilities"
        return f"Answers change under load: of {tried}, {changed}."
    if verdict.other_logprobs is None:
        return f"Answers keep their text under load: {tried}. No log probabilities were given."
    return f"Answers keep their bits under load: {tried}."
