"""When one of many rows is sent again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from pelton.errors import Error

T = TypeVar("T")

RETURN_SECONDS = 60.0  # that a lost server may take to serve again
_PAUSE_SECONDS = 1.0  # before a row that found the queue full is sent again
_STANDSTILL_SECONDS = 300.0  # a queue that stays full while no row ends is not worth waiting for


class Retries:
    """While the queue is full, and once if the server was lost, since a row may be the cause."""

    def __init__(self, wait_until_ready: Callable[[float], Awaitable[None]]) -> None:
        self.gone: Error | None = None  # the server did not return, so no other row waits for it
        self._wait_until_ready = wait_until_ready
        self._last_answer = time.monotonic()

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        lost_before = False
        while not self.gone:
            try:
                answer = await attempt()
            except Error as error:
                if self._is_busy(error):
                    await asyncio.sleep(_PAUSE_SECONDS)
                elif error.code is grpc.StatusCode.UNAVAILABLE and not lost_before:
                    lost_before = True
                    await self._await_return(error)
                else:
                    raise
            else:
                self._last_answer = time.monotonic()
                return answer
        raise Error(self.gone.code, self.gone.message)

    def _is_busy(self, error: Error) -> bool:
        # A message that is too large has the same status.
        full = error.code is grpc.StatusCode.RESOURCE_EXHAUSTED and "overloaded" in error.message
        return full and time.monotonic() - self._last_answer < _STANDSTILL_SECONDS

    async def _await_return(self, loss: Error) -> None:
        try:
            await self._wait_until_ready(RETURN_SECONDS)
        except Error:
            self.gone = loss
