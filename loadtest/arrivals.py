"""When requests arrive, in an open-loop test."""

import argparse
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Arrival:
    time: float
    stage: str  # names the rate in locust's statistics


def poisson(
    rates: Sequence[float], stage_seconds: float, start: float, share: float
) -> Iterator[Arrival]:
    """This process's `share` of the arrivals. Each rate lasts one stage, and the last for ever."""
    for index, rate in enumerate(rates):
        time = start + index * stage_seconds
        end = time + stage_seconds if index + 1 < len(rates) else math.inf
        while (time := time + random.expovariate(rate * share)) < end:
            yield Arrival(time, stage_name(rate))


def stage_name(rate: float) -> str:
    return f"{rate:g}/s"


def parse_rates(text: str) -> list[float]:
    try:
        rates = [float(rate) for rate in text.split(",") if rate]
    except ValueError:
        rates = [math.nan]
    if rates != sorted(set(rates)) or not all(0 < rate < math.inf for rate in rates):
        raise argparse.ArgumentTypeError(f"{text!r} is not rising rates above 0, such as 5,10,20")
    return rates
