"""What the users of both services share: options, pacing and measurement."""

import argparse
import functools
import os
import random
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

import grpc
import grpc.experimental.gevent
from locust import User, events, task
from locust.env import Environment
from locust.runners import MasterRunner

from loadtest import summary
from loadtest.arrivals import Arrival, parse_rates, poisson
from loadtest.scenarios import SCENARIOS
from pelton.v1 import common_pb2

# Several, since the server spreads connections over its workers. Few, since each holds one of the
# ten threads in gevent's pool.
CONNECTIONS = 4
METADATA = (("authorization", f"Bearer {key}"),) if (key := os.getenv("PELTON_API_KEY")) else ()


class Refused(Exception):
    """Holds only the status's name, so that locust counts errors by status."""


@functools.cache
def channels(host: str) -> list[grpc.Channel]:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 1000)]
    return [grpc.insecure_channel(host, options) for _ in range(CONNECTIONS)]


class PeltonUser(User):
    """Holds one conversation at a time, and makes one request per task."""

    abstract = True
    arrivals: ClassVar[Iterator[Arrival] | None] = None  # shared by the users of this process

    def begin_conversation(self, system_prompt: str) -> None:
        raise NotImplementedError

    def ask(self, question: str, params: common_pb2.SamplingParams) -> Generator[int, None, None]:
        """Yields the number of tokens in each message. PostNorm it hangs up."""
        raise NotImplementedError

    def on_start(self) -> None:
        options = self.environment.parsed_options
        scenario = SCENARIOS[options.scenario]
        self.scenario = replace(
            scenario,
            prompt_words=options.prompt_words or scenario.prompt_words,
            output_tokens=options.output_tokens or scenario.output_tokens,
        )
        self.turn = 0
        self.arrival = Arrival(time.monotonic(), summary.CLOSED_LOOP)
        if PeltonUser.arrivals:
            self.wait()  # type: ignore[no-untyped-call]

    def wait_time(self) -> float:
        now = time.monotonic()
        arrivals = PeltonUser.arrivals
        self.arrival = next(arrivals) if arrivals else Arrival(now, summary.CLOSED_LOOP)
        return max(0, self.arrival.time - now)

    @task
    def take_a_turn(self) -> None:
        if self.turn % self.scenario.turns == 0:
            self.begin_conversation(self.scenario.system_prompt())
        self.turn += 1
        length = self.scenario.answer_length()
        patience = random.randint(1, -(-length // 2)) if self.scenario.hangs_up else None
        params = common_pb2.SamplingParams(max_tokens=length, temperature=0.7, ignore_eos=True)

        # From when it was due, so that a request held up for want of a free user counts as late.
        sent = min(self.arrival.time, time.monotonic())
        received: list[tuple[float, int]] = []  # the time of each message, and the tokens so far
        tokens, error = 0, None
        try:
            with closing(self.ask(self.scenario.question(), params)) as answer:
                for count in filter(None, answer):
                    tokens += count
                    received.append((time.monotonic(), tokens))
                    if patience and tokens >= patience:
                        break
            if self.scenario.task == "generate" and not patience and tokens != length:
                raise Refused("wrong number of tokens")
        except Refused as refusal:
            error, self.turn = str(refusal), 0
        summary.record(self.environment, self.arrival.stage, sent, received, error)
        if error and not PeltonUser.arrivals:
            time.sleep(0.1)  # or a closed loop would spin while the server is down


@events.init_command_line_parser.add_listener
def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pelton").add_argument
    add("--scenario", choices=list(SCENARIOS), default="chat")
    add("--prompt-words", type=int, default=0, help="mean length; 0 takes the scenario's")
    add("--output-tokens", type=int, default=0, help="mean length; 0 takes the scenario's")
    add(
        "--rate",
        type=_checked_rates,
        default="",
        help="Poisson arrivals per second, or several rates such as 5,10,20; unset: a closed loop",
    )
    add("--stage-time", type=float, default=10.0, help="seconds at each of several rates")
    add("--goal-first-token", type=float, default=0.0, help="p99 in ms; 0 sets no goal")
    add("--goal-per-token", type=float, default=0.0, help="p99 in ms; 0 sets no goal")
    add("--goal-errors", type=float, default=0.0, help="the share of requests that may fail")
    add("--summary", default="", help="write the summary to this JSON file")


def _checked_rates(text: str) -> str:
    parse_rates(text)
    return text  # the web UI shows and returns text


@events.init.add_listener
def use_gevent(**_: Any) -> None:
    grpc.experimental.gevent.init_gevent()  # not on import: it must follow --processes' fork


@events.test_start.add_listener
def schedule_arrivals(environment: Environment, **_: Any) -> None:
    options = environment.parsed_options
    assert options
    if isinstance(environment.runner, MasterRunner):
        options.share = 1 / environment.runner.worker_count  # options travel to the workers
        return
    rates = parse_rates(options.rate)
    share = getattr(options, "share", 1)
    start = time.monotonic()
    PeltonUser.arrivals = poisson(rates, options.stage_time, start, share) if rates else None
