"""Makes the pixels that an engine asks for, and queues them for its stream."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from pelton.many import side_by_side
from pelton.v1.engine_pb2 import GenerateTokensRequest
from pelton_tokenizer.media.picture import Picture

_AT_ONCE = 4
# Huge pictures go one at a time, for their memory, and no ordinary one waits behind them.
_HUGE_PIXELS = 1 << 25
_THREADS = {False: ThreadPoolExecutor(_AT_ONCE), True: ThreadPoolExecutor(1)}


class _Piece(NamedTuple):
    digest: bytes
    size: int
    data: bytes
    taken: asyncio.Event | None = None  # of a picture's last


@dataclass
class _Delivery:
    """Shared by the jobs that wait for one picture. If one is cancelled, the next takes over."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    done: bool = False


class PixelSupply:
    def __init__(self, on_queued: Callable[[], None]) -> None:
        self._on_queued = on_queued
        self._pieces: deque[_Piece] = deque()
        self._deliveries: WeakValueDictionary[tuple[bytes, ...], _Delivery] = WeakValueDictionary()
        # Held until the pixels are sent, so a slow engine does not make them pile up.
        self._slots = {False: asyncio.Semaphore(_AT_ONCE), True: asyncio.Semaphore(1)}

    @property
    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def next_message(self) -> GenerateTokensRequest:
        piece, message = self._pieces.popleft(), GenerateTokensRequest()
        pixels = message.commands.add().pixels
        pixels.digest, pixels.size, pixels.data = piece.digest, piece.size, piece.data
        if piece.taken:
            piece.taken.set()
        return message

    async def deliver(self, pictures: Iterable[Picture]) -> None:
        """Returns once they are all ahead of whatever the stream sends next."""
        pairs = [(p, self._deliveries.setdefault(p.digests, _Delivery())) for p in pictures]
        await side_by_side(lambda pair: self._deliver(*pair), pairs, min(len(pairs), _AT_ONCE))

    async def _deliver(self, picture: Picture, delivery: _Delivery) -> None:
        async with delivery.turn:
            if delivery.done:
                return
            is_huge, loop = picture.stored_pixels > _HUGE_PIXELS, asyncio.get_running_loop()
            async with self._slots[is_huge]:
                tiles = await loop.run_in_executor(_THREADS[is_huge], picture.pixels)
                for digest, pieces in zip(picture.digests, tiles, strict=True):
                    size = sum(map(len, pieces))
                    self._pieces += (_Piece(digest, size, data) for data in pieces)
                taken = asyncio.Event()
                self._pieces[-1] = self._pieces[-1]._replace(taken=taken)
                self._on_queued()
                await taken.wait()
            delivery.done = True
            del self._deliveries[picture.digests]
