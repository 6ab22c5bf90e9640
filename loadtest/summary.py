"""Keeps the measurements in locust's statistics, and judges them when the test ends."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import locust.stats
from locust import events
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from loadtest.arrivals import parse_rates, stage_name

CLOSED_LOOP = "closed"
FIRST_TOKEN, PER_TOKEN, WHOLE = "first token", "per output token", "whole request"

# locust rounds to whole milliseconds, which is as long as a token takes on a GPU.
locust.stats.bucket_response_time = lambda ms: float(f"{ms:.3g}")  # type: ignore[assignment,return-value]

_started = 0.0


def record(
    environment: Environment,
    stage: str,
    sent: float,
    received: Sequence[tuple[float, int]],
    error: str | None,
) -> None:
    """`received` has each message's time and the tokens up to it; a message may hold several."""
    environment.events.request.fire(
        request_type=stage,
        name=WHOLE,
        response_time=1000 * (time.monotonic() - sent),
        response_length=received[-1][1] if received else 0,
        exception=error,
    )
    if not received:
        return
    # Straight into their own rows, so that locust's totals count each request once.
    (first, first_tokens), (last, tokens) = received[0], received[-1]
    rows: Any = environment.stats.entries
    rows[FIRST_TOKEN, stage].log(1000 * (first - sent), 0)
    if tokens > first_tokens:
        rows[PER_TOKEN, stage].log(1000 * (last - first) / (tokens - first_tokens), 0)


def summarize(environment: Environment, stage: str, began: float) -> dict[str, Any]:
    stats = environment.stats
    whole = stats.get(WHOLE, stage)
    seconds = (whole.last_request_timestamp or time.time()) - began
    errors = [error for error in stats.errors.values() if error.method == stage]
    result: dict[str, Any] = {
        "requests": whole.num_requests,
        "failures": whole.num_failures,
        "errors": {error.error: error.occurrences for error in errors},
        "output_tokens": whole.total_content_length,
        "tokens_per_second": round(whole.total_content_length / seconds, 1),
    }
    for key, name in (("first_token", FIRST_TOKEN), ("per_token", PER_TOKEN), ("whole", WHOLE)):
        row = stats.get(name, stage)
        for percent in (50, 99):
            milliseconds = row.get_response_time_percentile(percent / 100)
            result[f"{key}_p{percent}_ms"] = milliseconds if row.num_requests else None
    return result


def missed_goals(stage: dict[str, Any], options: Any) -> list[str]:
    if not stage["requests"]:
        return ["no request ended"]
    missed = []
    if stage["failures"] > options.goal_errors * stage["requests"]:
        missed.append(f"{stage['failures']} of {stage['requests']} requests failed")
    goals = {
        "first_token_p99_ms": options.goal_first_token,
        "per_token_p99_ms": options.goal_per_token,
    }
    for key, goal in goals.items():
        if goal and (stage[key] or 0) > goal:
            missed.append(f"{key} is {stage[key]:g}, and the goal is {goal:g}")
    return missed


@events.test_start.add_listener
@events.reset_stats.add_listener
def start_clock(**_: Any) -> None:
    global _started
    _started = time.time()


@events.init.add_listener
def count_the_last_requests(environment: Environment, **_: Any) -> None:
    """A master that quits gives its workers half a second to report, so wait for their users."""
    runner = environment.runner
    if isinstance(runner, WorkerRunner):
        runner.register_message("finish", lambda **_: runner.stop(), concurrent=True)
    elif isinstance(runner, MasterRunner):

        @environment.events.test_stopping.add_listener
        def finish(**_: Any) -> None:
            runner.send_message("finish")
            deadline = time.monotonic() + environment.stop_timeout + 5
            while runner.user_count and time.monotonic() < deadline:
                time.sleep(0.1)


@events.quitting.add_listener
def judge(environment: Environment, **_: Any) -> None:
    options = environment.parsed_options
    if isinstance(environment.runner, WorkerRunner) or not options or not _started:
        return
    stages = []
    for index, rate in enumerate(parse_rates(options.rate) or [0]):
        name = stage_name(rate) if rate else CLOSED_LOOP
        stage = summarize(environment, name, _started + index * options.stage_time)
        stage["rate"] = rate or None
        stage["missed"] = missed_goals(stage, options)
        stages.append(stage)
        verdict = "MISSED: " + "; ".join(stage["missed"]) if stage["missed"] else "goals met"
        print(
            f"{name}: {stage['requests']} requests, {stage['output_tokens']} output tokens, "
            f"{stage['tokens_per_second']:,g} tokens/s; {verdict}"
        )
    if options.summary:
        path = Path(options.summary)
        path.parent.mkdir(parents=True, exist_ok=True)
        results = {"scenario": options.scenario, "goal_first_token_ms": options.goal_first_token}
        path.write_text(json.dumps(results | {"stages": stages}, indent=1) + "\n")
    crashed = bool(environment.runner and environment.runner.exceptions)
    environment.process_exit_code = int(crashed or any(stage["missed"] for stage in stages))
