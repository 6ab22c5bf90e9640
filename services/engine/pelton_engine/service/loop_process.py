"""The loop's own process, where no gRPC work competes with it for the GIL."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from types import SimpleNamespace

from pelton_common import heap
from pelton_common.channel import Channel
from pelton_common.children import BEAT_SECONDS, attach, start_beating
from pelton_common.errors import EngineFailure, StartupError
from pelton_engine.assembly import Loaded, OnFailure, load
from pelton_engine.core.output import StepOutputs
from pelton_engine.core.request import Request
from pelton_engine.options import EngineOptions
from pelton_engine.service.control.errands import Errands
from pelton_engine.service.pipe import Command, DropPixels, PixelPiece, StepReport
from pelton_engine.service.pixel_store import PixelStore

_READ_SECONDS = 0.005  # that large messages may hold up a step, or half as long as the last took


def main(load_engine: Callable[[EngineOptions, OnFailure], Loaded] = load) -> None:
    frontend = attach()
    logging.getLogger().addHandler(QueueHandler(SimpleNamespace(put_nowait=frontend.send)))
    logging.getLogger("pelton_engine").setLevel(logging.INFO)  # the frontend has the real level
    with suppress(ConnectionError, EngineFailure, StartupError):  # the frontend knows of these
        options, changes = next(iter(frontend))
        stop_beating = start_beating(frontend)
        gc.disable()  # importing torch goes faster without it
        try:
            loaded = load_engine(changes.first_options(options), frontend.send)
        except StartupError as error:
            frontend.send(error)
            return
        # A full collection would walk all of torch's objects and hold up a step by 100 ms.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        stop_beating()  # from here on, only a step is a sign of life
        frontend.send(loaded.description)
        run(loaded, frontend)


def run(loaded: Loaded, frontend: Channel) -> None:
    loop, has_worked = loaded.loop, False
    loop.on_admission = lambda: frontend.send(StepReport(StepOutputs(), loop.load))
    errands = Errands(loaded.control, frontend.send) if loaded.control else None
    pixels, step_seconds = PixelStore(), 0.0
    while True:
        batches = frontend.receive(BEAT_SECONDS if loop.idle or loop.frozen else 0)
        batches += _read_on(frontend, max(_READ_SECONDS, step_seconds / 2))
        if has_worked and loop.idle and not batches:  # after a beat with nothing to do
            heap.release()
        has_worked = bool(batches) or not loop.idle
        for commands in batches:
            for command in commands:
                if isinstance(command, Request):
                    loop.add(pixels.attach(command))
                elif isinstance(command, int):
                    loop.cancel(command)
                elif isinstance(command, PixelPiece | DropPixels):
                    pixels.apply(command)
                else:
                    assert errands
                    errands.run(command)
        started = time.monotonic()
        frontend.send(StepReport(loop.step(), loop.load))
        step_seconds = time.monotonic() - started


def _read_on(frontend: Channel, seconds: float) -> list[list[Command]]:
    """With one read a step, an image would take dozens of steps to arrive."""
    batches, deadline = [], time.monotonic() + seconds
    while frontend.is_amid_large_message and (left := deadline - time.monotonic()) > 0:
        batches += frontend.receive(left)
    return batches


if __name__ == "__main__":
    main()
