"""Reads the images of calls off the event loop, and bounds the memory that they hold."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pelton.v1.text_pb2 import GenerateRequest
from pelton_common.errors import Code, RequestError
from pelton_tokenizer.limits import check_limit
from pelton_tokenizer.media.fetching import with_downloads
from pelton_tokenizer.media.limits import MAX_CALL_PIXELS, MAX_HELD_BYTES, MAX_RESIZED_BYTES
from pelton_tokenizer.media.picture import Picture
from pelton_tokenizer.media.processor import ANY_TOKENS, Detail, Processor
from pelton_tokenizer.media.sources import Source, take_sources

Count = Callable[[int], None]

_SMALL_CALL_BYTES = 1 << 20  # never refused for what other calls hold


class ImageIntake:
    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        self._allowed_hosts = allowed_hosts
        self._threads = ThreadPoolExecutor(4)
        self._held_bytes = 0

    @contextmanager
    def holding(self) -> Iterator[Count]:
        """Gives a function that counts bytes as held, until the block ends."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            own += size
            self._held_bytes += size
            if self._held_bytes > MAX_HELD_BYTES and own > _SMALL_CALL_BYTES:
                message = f"overloaded: open calls hold over {MAX_HELD_BYTES >> 20} MiB of images"
                raise RequestError(f"{message}; try again", Code.RESOURCE_EXHAUSTED)

        try:
            yield count
        finally:
            self._held_bytes -= own

    async def read(
        self, request: GenerateRequest, processor: Processor, most_tokens: int, count: Count
    ) -> list[Picture]:
        """Takes the images out of the request."""
        run = asyncio.get_running_loop().run_in_executor
        sources = await run(self._threads, take_sources, request.chat)
        count(sum(len(source.content) for source in sources))
        sources = await with_downloads(sources, self._allowed_hosts, count)
        salt = request.cache_salt
        return await run(self._threads, read_pictures, sources, processor, most_tokens, salt)


def read_pictures(
    sources: Sequence[Source], processor: Processor, most_tokens: int = ANY_TOKENS, salt: str = ""
) -> list[Picture]:
    """Of sources that are files. A file that stands several times is read once."""
    known: dict[tuple[int, bool], Picture] = {}
    pictures = []
    for name, file, low_detail in sources:
        assert isinstance(file, bytes)
        if (key := (id(file), low_detail)) not in known:
            known[key] = Picture(name, file, processor, Detail(low_detail, most_tokens), salt)
        pictures.append(known[key])
    stored = sum(picture.stored_pixels for picture in pictures)
    check_limit("the number of pixels in all the images", stored, MAX_CALL_PIXELS)
    resized = sum(picture.resized_bytes for picture in pictures)
    check_limit("the size of all the images in bytes, once resized", resized, MAX_RESIZED_BYTES)
    return pictures
