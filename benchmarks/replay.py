"""Replays agents' sessions through the scheduler, with no model, and counts the cache's hits.

    python -m benchmarks.replay FOLDER [--sessions 64] [--pool 2000000] [--model hybrid]

FOLDER has traces in the form of github.com/callanjfox/kv-cache-tester: a JSON file for each
session, whose requests have a time, lengths, and a number for each block of their prompt.
"""

import argparse
import heapq
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from pelton_engine.core.cache.state import StatesSize
from pelton_engine.core.cache.window import WindowSize
from pelton_engine.core.plan import PAGE_TOKENS, Capacity, StepResult
from pelton_engine.core.request import Request
from pelton_engine.core.scheduler import Scheduler

# Of an 8B model on an H100.
_STEP_SECONDS, _TOKEN_SECONDS, _KEY_SECONDS = 5e-3, 2.5e-5, 4.3e-8


def _dense(pool: int) -> Capacity:
    return Capacity(pool // PAGE_TOKENS, 256, pool, min(8192, pool // 16), min(2048, pool // 16))


def _windowed(pool: int) -> Capacity:
    window = WindowSize(pool // PAGE_TOKENS // 2, min(1024, pool // 128))
    return replace(_dense(pool), groups=[window])


def _hybrid(pool: int) -> Capacity:
    return replace(_dense(pool), slots=32, groups=[StatesSize(48)])


MODELS: dict[str, Callable[[int], Capacity]] = {
    "dense": _dense,
    "windowed": _windowed,
    "hybrid": _hybrid,
}


class Turn(NamedTuple):
    pause: float  # seconds since the turn before it ended
    prompt_ids: Sequence[int]
    output_tokens: int


class Replayed(NamedTuple):
    cached: list[int]  # each turn's tokens, in the order in which they ended
    prompt_tokens: int
    seconds: float


def replay(agents: Sequence[Sequence[Turn] | Iterator[Turn]], capacity: Capacity) -> Replayed:
    """Each agent sends its turns that fit, one after another. The clock models a GPU."""
    scheduler, turns = Scheduler(capacity), [iter(agent) for agent in agents]
    due: list[tuple[float, int, Turn]] = []
    cached, prompt_tokens, now, longest = [], 0, 0.0, capacity.max_context

    def send_next(agent: int) -> None:
        fitting = (t for t in turns[agent] if len(t.prompt_ids) + t.output_tokens <= longest)
        if turn := next(fitting, None):
            heapq.heappush(due, (now + turn.pause, agent, turn))

    for agent in range(len(agents)):
        send_next(agent)
    while due or not scheduler.idle:
        now = max(now, due[0][0]) if scheduler.idle else now
        while due and due[0][0] <= now:
            _, agent, turn = heapq.heappop(due)
            scheduler.add(Request(agent, turn.prompt_ids, turn.output_tokens))
        if plan := scheduler.plan():
            spans = plan.spans
            now += _STEP_SECONDS + sum(
                _TOKEN_SECONDS * len(span.tokens) + _KEY_SECONDS * span.start for span in spans
            )
            result = StepResult([[0] * span.logit_rows for span in spans])
            for output in scheduler.commit(result).others:
                if output.end:
                    cached.append(output.end.cached_tokens)
                    prompt_tokens += output.end.prompt_tokens
                    send_next(output.request_id)
    return Replayed(cached, prompt_tokens, now)


def read_trace(path: Path, number: int, shrink: int, most_turns: int) -> Iterator[Turn]:
    """A session's own requests, without its subagents'. Its blocks are its own."""
    trace, before = json.loads(path.read_text()), 0.0
    requests = [each for each in trace["requests"] if each.get("hash_ids")]
    for request in requests[:most_turns]:
        size = trace["block_size"] // shrink
        blocks = (repeat(number << 20 | block, size) for block in request["hash_ids"])
        pause, before = request["t"] - before, request["t"]
        output_tokens = max(1, request["out"] // shrink)
        yield Turn(pause / shrink, array("i", chain.from_iterable(blocks)), output_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--pool", type=int, default=2_000_000, help="tokens")
    parser.add_argument("--first", type=int, default=0, help="skip so many sessions")
    parser.add_argument("--sessions", type=int, default=64)
    parser.add_argument("--agents", type=int, default=32, help="sessions that are open at a time")
    parser.add_argument("--turns", type=int, default=40, help="the most of each session")
    parser.add_argument("--shrink", type=int, default=16, help="divides tokens and pauses")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.json"))[args.first : args.first + args.sessions]
    sessions = [read_trace(path, i, args.shrink, args.turns) for i, path in enumerate(paths)]
    agents = [chain.from_iterable(sessions[i :: args.agents]) for i in range(args.agents)]
    cached, prompt_tokens, _ = replay(agents, MODELS[args.model](args.pool // args.shrink))
    print(f"{len(cached):,} turns: {sum(cached) / prompt_tokens:.1%} of their tokens were cached")


if __name__ == "__main__":
    main()
