"""Runs many requests side by side, and gives their results in order."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from pelton.errors import Error
from pelton.requests import ChatOptions, Options
from pelton.retries import Retries
from pelton.v1.text_pb2 import GenerateResponse

T = TypeVar("T")
Row = Callable[[], AsyncIterator[GenerateResponse]]  # sends a request, each time it is called

CONCURRENCY = 512  # twice the default of --max-running, so that the engine never lacks work


class ManyOptions(Options, total=False):
    each: Iterable[Mapping[str, Any]] | None  # for each row, options that replace the shared ones
    concurrency: int
    progress: bool


class ManyChatOptions(ManyOptions, ChatOptions, total=False):
    pass


@dataclass(frozen=True, slots=True)
class Result:
    """Of one row: its `n` completions, each as one whole piece, or else why it has none."""

    completions: list[GenerateResponse] = field(default_factory=list)
    error: Error | None = None

    @property
    def text(self) -> str:
        """Of the first completion. Raises the row's error, if it failed."""
        if self.error:
            raise self.error
        return self.completions[0].text


def pair_with_options(
    inputs: Iterable[T], each: Iterable[Mapping[str, Any]] | None, shared: dict[str, Any]
) -> list[tuple[T, dict[str, Any]]]:
    if isinstance(inputs, str):
        raise TypeError("give a list of inputs, not one string")
    inputs = list(inputs)
    own: list[Mapping[str, Any]] = [{}] * len(inputs) if each is None else list(each)
    if len(own) != len(inputs):
        raise ValueError(f"each has {len(own)} entries, but there are {len(inputs)} inputs")
    return [(input, {**shared, **options}) for input, options in zip(inputs, own, strict=True)]


async def collect(
    rows: Sequence[Row], retries: Retries, concurrency: int, progress: bool
) -> list[Result]:
    from tqdm.auto import tqdm  # slow to import

    results = [Result()] * len(rows)

    async def run(index: int) -> None:
        try:
            results[index] = Result(await retries.call(lambda: _completions(rows[index])))
        except Error as error:
            results[index] = Result(error=error)
        bar.update()

    with tqdm(total=len(rows), unit="row", disable=not progress) as bar:
        await side_by_side(run, range(len(rows)), concurrency)
    return results


async def side_by_side(run: Callable[[T], Awaitable[None]], items: Iterable[T], count: int) -> None:
    """Takes an item only when one of `count` places is free."""
    if count < 1:
        raise ValueError(f"concurrency is {count}, but must be at least 1")
    waiting = iter(items)

    async def take_turns() -> None:
        for item in waiting:
            await run(item)

    try:
        async with asyncio.TaskGroup() as places:
            for _ in range(count):
                places.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, since a notebook's own already has an event loop. Ctrl-C cancels the work."""
    interrupted = threading.Event()

    async def run() -> T:
        task = asyncio.create_task(work)
        while not task.done() and not interrupted.is_set():
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, run()).result()
        finally:
            interrupted.set()


async def _completions(row: Row) -> list[GenerateResponse]:
    try:
        stream = row()
    except (TypeError, ValueError) as mistake:  # such as a prompt that is None
        raise Error(grpc.StatusCode.INVALID_ARGUMENT, str(mistake)) from None
    pieces = defaultdict(list)
    async for piece in stream:
        pieces[piece.index].append(piece)
    return [_joined(pieces[index]) for index in sorted(pieces)]


def _joined(pieces: list[GenerateResponse]) -> GenerateResponse:
    whole = GenerateResponse()
    for piece in pieces:
        whole.MergeFrom(piece)  # which extends the lists, but replaces the texts
    for text in GenerateResponse.DESCRIPTOR.fields:
        if text.type == text.TYPE_STRING:
            setattr(whole, text.name, "".join(getattr(piece, text.name) for piece in pieces))
    return whole
