"""Raise the rate of Poisson arrivals step by step, and chart latency against load.

Options that are not listed here go to locust, such as --host, --scenario or --prompt-words.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from loadtest.arrivals import parse_rates


def highest_rate(stages: list[dict[str, Any]]) -> float | None:
    """The last rate before the first that missed a goal."""
    met = itertools.takewhile(lambda stage: not stage["missed"], stages)
    return max((stage["rate"] for stage in met), default=None)


def draw(results: dict[str, Any], title: str) -> Figure:
    stages, goal = results["stages"], results["goal_first_token_ms"]
    chart = Figure(figsize=(9, 3.6), layout="constrained")
    chart.suptitle(title)
    first_token, per_token = chart.subplots(1, 2)
    panels = {"first_token": first_token, "per_token": per_token}
    for key, axes in panels.items():
        for percentile, color in (("p99", "#0b6bcb"), ("p50", "#8fbce8")):
            points = [stage[f"{key}_{percentile}_ms"] or math.nan for stage in stages]
            axes.plot([s["rate"] for s in stages], points, "o-", color=color, label=percentile)
        axes.set_xlabel("offered load, requests/s")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
    first_token.set(ylabel="time to first token, ms", yscale="log")
    first_token.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    first_token.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    first_token.minorticks_off()
    first_token.axhline(goal, color="#555555", linestyle="--", linewidth=1, label=f"{goal:g} ms")
    if best := highest_rate(stages):
        first_token.axvline(best, color="#5aa469", linewidth=1, label=f"met up to {best:g}/s")
    first_token.legend(frameon=False)
    per_token.set(ylabel="time per output token, ms", ylim=(0, None))
    return chart


def run_locust(args: argparse.Namespace, extra: list[str]) -> None:
    options = {
        "locustfile": Path(__file__).with_name("locustfile.py"),
        "processes": args.processes,
        "master-bind-host": "127.0.0.1",
        "users": args.users,
        "spawn-rate": args.users,
        "rate": ",".join(map(str, args.rates)),
        "stage-time": args.stage_time,
        "run-time": len(args.rates) * args.stage_time,
        "stop-timeout": 3,
        "goal-first-token": args.goal_first_token,
        "summary": args.results,
        "loglevel": "WARNING",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    args.results.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "locust", "--headless", "--only-summary", *flags, *extra])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.sweep",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--rates", type=parse_rates, default="25,100,200,300,350,400,450,500", help="requests/s")
    add("--stage-time", type=int, default=6, help="seconds at each rate")
    add("--goal-first-token", type=float, default=200, help="p99 in ms")
    add("--users", type=int, default=1024, help="the most requests open at once")
    add("--processes", type=int, default=min(8, -(-(os.cpu_count() or 1) // 2)), help="of locust")
    add("--results", type=Path, default="build/sweep.json", help="the JSON to write")
    add("--chart", type=Path, default="build/sweep.svg", help="the .svg or .png to write")
    add("--title", default="Latency against offered load", help="of the chart")
    add("--redraw", action="store_true", help="draw from --results, with no new run")
    args, extra = parser.parse_known_args()

    if not args.redraw:
        run_locust(args, extra)
    if not args.results.exists():
        sys.exit(f"There are no results in {args.results}")
    results = json.loads(args.results.read_text())
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    draw(results, args.title).savefig(args.chart, dpi=150)
    goal = f"p99 time to first token under {results['goal_first_token_ms']:g} ms with no errors"
    if best := highest_rate(results["stages"]):
        print(f"The highest rate that keeps {goal}: {best:g} requests/s")
    else:
        sys.exit(f"No rate kept {goal}")


if __name__ == "__main__":
    main()
