"""Time lm-eval's multiple choice on the CPU: one long context, scored with each of its endings.

lm-eval's own client sends the requests, with its defaults. It needs the `compat` extra.
"""

import argparse
import os
import time
from pathlib import Path
from typing import NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks.cpu import make_settings, processor
from benchmarks.perplexity import TEXT
from benchmarks.server import process_tree, running_server
from benchmarks.settings import Settings
from pelton_engine.options import EngineOptions

_ENDING_WORDS = 3
_PACKAGE_FOLDERS = ("cli", "clients/python", "engine_ext", "services/*")


class Run(NamedTuple):
    seconds: float
    processor_seconds: float  # of all the server's processes
    scores: list[tuple[float, bool]]


def questions(count: int, context_words: int, endings: int) -> list[Instance]:
    """Each context starts at another word of the text, so that no two share a page."""
    words = TEXT.read_text().split()

    def passage(start: int, length: int) -> str:
        return " ".join(words[(start + index) % len(words)] for index in range(length))

    pairs = [
        (passage(start, context_words), " " + passage(start + context_words + 7 * i, _ENDING_WORDS))
        for start in range(0, 37 * count, 37)
        for i in range(endings)
    ]
    return [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]


def measure(settings: Settings, asked: list[Instance], **environment: str) -> Run:
    url = f"http://127.0.0.1:{settings.http_port}/v1/completions"
    client = LocalCompletionsAPI(url, model=str(settings.checkpoint), max_length=8192)
    with running_server(settings, **environment) as server:

        def clocks() -> tuple[float, float]:
            used = sum(sum(process.cpu_times()[:2]) for process in process_tree(server.pid))
            return time.monotonic(), used

        before, scores, after = clocks(), client.loglikelihood(asked), clocks()
    run = Run(after[0] - before[0], after[1] - before[1], scores)
    print(f"{run.seconds:.1f} s, with {run.processor_seconds:.1f} s of the server's processor time")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoring", description=__doc__)
    add = parser.add_argument
    add("--model", default=EngineOptions().model, help="default: %(default)s")
    add("--questions", type=int, default=4, help="default: %(default)s")
    add("--context-words", type=int, default=750, help="default: %(default)s")
    add("--endings", type=int, default=6, help="default: %(default)s")
    add("--against", type=Path, metavar="FOLDER", help="a checkout of another release, to compare")
    parser.set_defaults(runs=1, output=Path("build/benchmark-scoring.json"))  # beside it, the log
    args = parser.parse_args()
    if args.against and not (args.against / "cli/pelton_cli").is_dir():
        parser.error(f"{args.against} is not a checkout of pelton")
    settings = make_settings(args)
    args.output.parent.mkdir(exist_ok=True)
    asked = questions(args.questions, args.context_words, args.endings)
    print(f"This tree, on {processor()}:")
    ours = measure(settings, asked)
    if args.against:
        folders = [path for each in _PACKAGE_FOLDERS for path in args.against.resolve().glob(each)]
        print(f"{args.against}:")
        theirs = measure(settings, asked, PYTHONPATH=os.pathsep.join(map(str, folders)))
        gap = max(abs(a - b) for (a, _), (b, _) in zip(ours.scores, theirs.scores, strict=True))
        print(
            f"This tree is {theirs.seconds / ours.seconds:.2f} times as fast, and "
            f"{theirs.processor_seconds / ours.processor_seconds:.2f} by processor time. "
            f"The scores differ by at most {gap:.2g}."
        )


if __name__ == "__main__":
    main()
