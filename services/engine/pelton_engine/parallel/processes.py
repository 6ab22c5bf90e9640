"""Starts, watches and ends the ranks after the first. The loss of one ends them all.

It imports no torch, so that the followers can import theirs while the leader does.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from pelton_common.channel import pack
from pelton_common.children import BEAT_SECONDS, ChildProcess
from pelton_common.errors import EngineFailure, StartupError
from pelton_engine.core.copies import Copied

T = TypeVar("T")

CAUSE_SECONDS = 5.0  # how long a failed collective waits to hear which rank is gone
# How long a rank may be silent. Starting CUDA holds the GIL, on some machines for many seconds.
_LOADING_SECONDS = 600.0
_RUNNING_SECONDS = 15.0


def _start_follower(rank: int, rendezvous: int) -> ChildProcess:
    name = f"tensor-parallel rank {rank}"
    follower = ChildProcess(name, "pelton_engine.parallel.follower", [rendezvous])
    follower.send((rendezvous, rank))
    return follower


class Followers:
    """`on_failure` may be called from another thread, since the loop may be idle or stuck."""

    def __init__(self, ranks: int, on_failure: Callable[[Exception], None]) -> None:
        # It has no name, so that a kill leaves no file. torch opens it by number for as long as
        # its store lives, so it is never closed.
        self.rendezvous = os.memfd_create("rendezvous")
        self.loaded = False
        self.on_stop: Callable[[], None] = lambda: None
        self._followers = [_start_follower(rank, self.rendezvous) for rank in range(1, ranks)]
        self._on_failure = on_failure
        self._failure: Exception | None = None
        self._copied: list[Copied] = []
        self._lock = threading.RLock()
        self._stopped = threading.Event()

    def start(self, message: object) -> None:
        """Sends the first message once all have imported torch, and watches them from then on."""
        for follower in self._followers:
            with suppress(ConnectionError):  # the watch finds out why
                follower.channel.receive(_LOADING_SECONDS)
        threading.Thread(target=self._watch, daemon=True).start()
        self.send(message)

    def meet(self, join: Callable[[], T]) -> T:
        """Runs `join` in a thread, which is left behind if it waits for a rank that is lost."""
        joined: Future[T] = Future()

        def run() -> None:
            try:
                joined.set_result(join())
            except Exception as error:
                joined.set_exception(ConnectionError(error))

        threading.Thread(target=run, daemon=True).start()
        while not wait([joined], BEAT_SECONDS).done:
            self._raise_failure()
        return joined.result()

    def send(self, message: object) -> None:
        body = pack(message)
        for follower in self._followers:
            follower.channel.socket.sendall(body)

    def take_copied(self) -> list[Copied]:
        with self._lock:
            for follower in self._followers:
                self._hear(follower)
            copied, self._copied = self._copied, []
        return copied

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds work that all ranks do. If it is cut short, they are out of step for good."""
        self._raise_failure()
        try:
            yield
        except ConnectionError as error:
            self._stopped.wait(CAUSE_SECONDS)
            cause = str(error).partition("\n")[0]
            self.stop(EngineFailure(f"the tensor-parallel ranks lost each other: {cause}"))
        except BaseException:
            self.stop()
            raise
        self._raise_failure()

    def stop(self, failure: Exception | None = None) -> None:
        with self._lock:
            if self._failure:
                return
            self._failure = failure or EngineFailure("the tensor-parallel ranks have been stopped")
            if failure:
                self._on_failure(failure)
            for follower in self._followers:
                follower.signal(signal.SIGKILL)
            self.on_stop()
            for follower in self._followers:
                follower.end()
            self._stopped.set()

    def _raise_failure(self) -> None:
        with self._lock:
            if self._failure:
                raise self._failure

    def _watch(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            patience = _RUNNING_SECONDS if self.loaded else _LOADING_SECONDS
            for follower in self._followers:
                self._hear(follower)
                if follower.count_beat() > patience:
                    self.stop(EngineFailure(f"{follower.name} has not answered for {patience:g} s"))

    def _hear(self, follower: ChildProcess) -> None:
        with self._lock:
            try:
                messages = follower.receive()
            except ConnectionError:
                return self.stop(EngineFailure(follower.end()))
            for message in messages:
                if isinstance(message, Copied):
                    self._copied.append(message)
                else:
                    self.stop(StartupError(f"{follower.name}: {message}"))
