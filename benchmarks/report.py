"""A run's results. They live in a JSON file, so a part that dies loses nothing measured.

`figures` maps a source (pelton, embedded, limit, transformers or a peer) to its figures by name,
and `samples` holds the runs behind each median. A peer's file is like `figures`:
{"some-engine": {"single": 639, "long_first_token": 0.369}}.
"""

import json
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pelton_cli.bench.results import number

OUTPUT_RATE = "output tok/s"
UNITS = {
    "prefill": "input tok/s",
    "deep": "input tok/s",
    "long_first_token": "seconds",
    "sessions": "seconds",
    "start": "seconds",
    "start_unbuilt": "seconds",
    "worst_gap": "ms",
    "image1": "ms",
    "image64": "ms",
    "image_gap": "ms",
    "update": "ms",
    "sleep_wake": "ms",
    "gpu_outside_pool": "GB",
    "host_memory": "MB",
    "host_memory_growth": "MB",
    "descriptor_growth": "files",
    "copy_bandwidth": "GB/s",
    "matmul_rate": "TFLOP/s",
}


@dataclass(frozen=True, slots=True)
class Report:
    path: Path

    def begin(self, **facts: object) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({**facts, "figures": {}, "samples": {}, "failures": []}))

    def read(self) -> dict[str, Any]:
        return dict(json.loads(self.path.read_text()))

    def note(self, **facts: object) -> None:
        with self._editing() as results:
            results.update(facts)

    def add(self, source: str, name: str, value: float, samples: Iterable[float] = ()) -> None:
        samples = list(samples)
        with self._editing() as results:
            results["figures"].setdefault(source, {})[name] = value
            if samples:
                results["samples"].setdefault(source, {})[name] = samples
        detail = f"  ({'  '.join(map(number, samples))})" if samples else ""
        print(f"{source:<13}{name:<19}{number(value):>9} {unit(name)}{detail}", flush=True)

    def add_medians(self, source: str, runs: Iterable[Mapping[str, float]]) -> None:
        samples = defaultdict(list)
        for run in runs:
            for name, value in run.items():
                samples[name].append(value)
        for name, values in samples.items():
            self.add(source, name, statistics.median(values), values)

    def merge(self, peer_file: Path) -> None:
        with self._editing() as results:
            results["figures"] |= json.loads(peer_file.read_text())

    def fail(self, what: str, why: str) -> None:
        print(f"FAILED {what}: {why}", file=sys.stderr, flush=True)
        with self._editing() as results:
            results["failures"].append(f"{what}: {why}")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Records a failure and goes on, so that one part's fault costs no other its figures."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(what, repr(error))

    def table(self) -> str:
        figures = self.read()["figures"]
        sources = sorted(figures, key=lambda source: (source != "pelton", source == "limit"))
        names = dict.fromkeys(name for source in sources for name in figures[source])
        shares = [other for other in ("limit", "embedded") if {"pelton", other} <= figures.keys()]
        rows = [["", "unit", *sources, *(f"pelton / {other}" for other in shares)]]
        for name in names:
            values = {source: figures[source].get(name) for source in sources}
            row = ["" if value is None else number(value) for value in values.values()]
            for other in shares:
                ours, theirs = values["pelton"], values[other]
                row.append(f"{speed_ratio(name, ours, theirs):.1%}" if ours and theirs else "")
            rows.append([name, unit(name), *row])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.rjust, row, widths))} |" for row in rows)

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        results = self.read()
        yield results
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(results, indent=1) + "\n")
        partial.replace(self.path)


def unit(name: str) -> str:
    return UNITS.get("prefill" if name.startswith("prefill") else name, OUTPUT_RATE)


def speed_ratio(name: str, value: float, reference: float) -> float:
    """Above 1 when `value` is the faster, whether the figure is a rate or a time."""
    return reference / value if unit(name) == "seconds" else value / reference
