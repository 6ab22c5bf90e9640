"""The frontend's ledger of the pixels that the loop's process keeps."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from pelton.v1 import engine_pb2
from pelton_common.errors import Code, RequestError
from pelton_engine.core.vision.image import DIGEST_BYTES, Image
from pelton_engine.service.pipe import Command, DropPixels, PixelPiece

_MOST_IMAGE_BYTES = 256 << 20
_IDLE_BYTES = 2 << 30  # of images that nothing holds, kept for later turns
_HELD_BYTES = 8 << 30  # of images that unfinished requests and uploads hold
_ENTRY_BYTES = 1024  # what an image counts as at least


class MissingPixels(RequestError):
    def __init__(self, digests: Sequence[bytes]) -> None:
        super().__init__(
            f"the engine lacks the pixels of {len(digests)} images; send them, and start again",
            Code.FAILED_PRECONDITION,
        )
        self.digests = digests


@dataclass(slots=True)
class _Entry:
    size: int
    holders: int = 0
    is_whole: bool = False

    @property
    def weight(self) -> int:
        return max(self.size, _ENTRY_BYTES)


class PixelLedger:
    """Pieces go on to the loop as they come, so an image crosses the pipe once, in small messages.

    The methods that return commands need them sent, in order, before any later request.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry] = {}
        self._idle: dict[bytes, _Entry] = {}  # least recently used first
        self._bytes = self._idle_bytes = 0
        self._uploads: dict[Hashable, tuple[bytes, int]] = {}  # by stream: a digest, and how far
        self._requests: dict[int, list[bytes]] = {}

    def receive(self, stream: Hashable, piece: engine_pb2.Pixels) -> list[Command]:
        """Raises RequestError if the piece breaks the protocol."""
        digest, data, commands = piece.digest, piece.data, list[Command]()
        if self._uploads.get(stream, (None,))[0] != digest:
            self.abandon(stream)
            commands += self._begin(digest, piece.size)
            self._uploads[stream] = digest, 0
        entry, offset = self._entries[digest], self._uploads[stream][1]
        if offset + len(data) > entry.size:
            raise RequestError(f"the pieces of an image have more than its {entry.size} bytes")
        if not entry.is_whole:
            commands.append(PixelPiece(digest, offset, data))
        self._uploads[stream] = digest, offset + len(data)
        if offset + len(data) == entry.size:
            entry.is_whole = True
            self.abandon(stream)
        return commands

    def abandon(self, stream: Hashable) -> None:
        """Ends the stream's upload, if it has one."""
        if upload := self._uploads.pop(stream, None):
            self._let_go(upload[:1])

    def hold(self, request_id: int, images: Sequence[Image]) -> None:
        """Until `release`. Raises RequestError unless it has all their pixels."""
        if not images:
            return
        whole = {}
        for index, image in enumerate(images):
            if (entry := self._entries.get(image.digest)) and entry.is_whole:
                whole[image.digest] = entry
                if entry.size != image.size:
                    message = f"takes {image.size} bytes, but its digest has {entry.size}"
                    raise RequestError(f"images[{index}] {message}")
        self._hold(whole)
        self._requests[request_id] = list(whole)
        missing = list(dict.fromkeys(each.digest for each in images if each.digest not in whole))
        if missing or self._bytes - self._idle_bytes > _HELD_BYTES:
            self.release(request_id)  # which makes them the last to be evicted
            raise MissingPixels(missing) if missing else _overloaded()

    def release(self, request_id: int) -> None:
        self._let_go(self._requests.pop(request_id, ()))

    def _begin(self, digest: bytes, size: int) -> list[Command]:
        if len(digest) != DIGEST_BYTES or not 0 < size <= _MOST_IMAGE_BYTES:
            raise RequestError(
                f"pixels came with a digest of {len(digest)} bytes and a size of {size}, but need "
                f"one of {DIGEST_BYTES} and a size from 1 to {_MOST_IMAGE_BYTES}"
            )
        if digest not in self._entries:
            if self._bytes - self._idle_bytes > _HELD_BYTES + _IDLE_BYTES:
                raise _overloaded()
            self._entries[digest] = _Entry(size)
            self._bytes += self._entries[digest].weight
        elif (known := self._entries[digest].size) != size:
            raise RequestError(f"pixels came with a size of {size}, but their digest has {known}")
        self._hold([digest])
        evicted = []
        while self._idle_bytes > _IDLE_BYTES:
            evicted.append(oldest := next(iter(self._idle)))
            self._idle_bytes -= self._idle.pop(oldest).weight
            self._bytes -= self._entries.pop(oldest).weight
        return [DropPixels(evicted)] if evicted else []

    def _hold(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._entries[digest].holders += 1
            if entry := self._idle.pop(digest, None):
                self._idle_bytes -= entry.weight

    def _let_go(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            entry = self._entries[digest]
            entry.holders -= 1
            if not entry.holders:
                self._idle[digest] = entry
                self._idle_bytes += entry.weight


def _overloaded() -> RequestError:
    message = f"unfinished requests hold {_HELD_BYTES >> 30} GiB of pixels, which is the limit"
    return RequestError(f"the engine is overloaded: {message}", Code.RESOURCE_EXHAUSTED)
