"""Draw the results of `benchmarks.serving`: each engine's speed as a share of the limit."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.report import speed_ratio, unit
from pelton_cli.bench.results import number
from pelton_cli.bench.workloads import VARIANTS

COLORS = {"pelton": "#0b6bcb", "transformers": "#b8bec6"}
PEER_COLORS = ("#e8963a", "#5aa469", "#9a6fb0")


def draw(results: dict[str, Any]) -> Figure:
    figures, limits = results["figures"], results["figures"]["limit"]
    variants = {workload.name for workload in VARIANTS}
    names = [name for name in figures["pelton"] if name in limits and name not in variants]
    peers = [source for source in figures if source not in (*COLORS, "limit", "embedded")]
    colors = COLORS | dict(zip(peers, PEER_COLORS, strict=False))
    sources = [source for source in ("pelton", *peers, "transformers") if source in figures]

    chart = Figure(figsize=(8, 1.3 + 0.2 * len(names) * (len(sources) + 0.7)), layout="constrained")
    axes = chart.subplots()
    height = 0.84 / len(sources)
    for index, source in enumerate(sources):
        values = {name: figures[source][name] for name in names if name in figures[source]}
        bars = axes.barh(
            [names.index(name) + (index + 0.5) * height - 0.42 for name in values],
            [speed_ratio(name, value, limits[name]) for name, value in values.items()],
            height,
            color=colors.get(source),
            label=source,
        )
        axes.bar_label(bars, list(map(number, values.values())), padding=3, fontsize=8)
    axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(names)), [f"{name}\n{unit(name)}" for name in names], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.06, y=0.02)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("speed, as a share of the limit set by memory bandwidth and matmul rate")
    axes.set_title(f"Llama {results['shape']} shape, bf16, {results['hardware']}")
    axes.spines[["top", "right"]].set_visible(False)
    chart.legend(loc="outside lower center", ncols=len(sources), frameon=False)
    return chart


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark's JSON")
    parser.add_argument("chart", type=Path, help="the .svg or .png to write")
    parser.add_argument(
        "--peer", type=Path, help='figures to show too: {"engine": {"single": 639}}'
    )
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    if args.peer:
        results["figures"] |= json.loads(args.peer.read_text())
    if not {"pelton", "limit"} <= results["figures"].keys():
        parser.error(f"{args.results} must come from a run with the parts `served` and `limit`")
    draw(results).savefig(args.chart, dpi=150)


if __name__ == "__main__":
    main()
