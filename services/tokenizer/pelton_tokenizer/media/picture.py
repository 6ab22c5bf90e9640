"""One image of a call: its file, and all that is known of it without decoding."""

from collections.abc import Sequence
from hashlib import sha256

import PIL
from PIL import Image

from pelton.v1.engine_pb2 import PromptImage
from pelton_common.errors import RequestError
from pelton_tokenizer.media.decoding import BadImage, decode, measure
from pelton_tokenizer.media.limits import MAX_FILE_BYTES
from pelton_tokenizer.media.processor import Detail, Processor, Size

_PIECE_BYTES = 768 << 10  # small enough to copy on an event loop
# Digests outlive the process, in cached pages. Raise this when a file comes to give other pixels.
_DECODING_VERSION = 1


def refusal(name: str, problem: object) -> RequestError:
    return RequestError(f"the image {name[:200]!r} {problem}")


class Picture:
    """Its digests come from the file, so pixels are made only for an engine that lacks them."""

    def __init__(
        self, name: str, file: bytes, processor: Processor, detail: Detail, salt: str
    ) -> None:
        self.name, self.file, self._processor = name, file, processor
        if len(file) > MAX_FILE_BYTES:
            raise refusal(name, f"has {len(file)} bytes, but the limit is {MAX_FILE_BYTES}")
        try:
            width, height = measure(file)
            self.layout = processor.layout(width, height, detail)
        except BadImage as problem:
            raise refusal(name, problem) from None
        except ValueError as problem:
            raise refusal(name, f"has {width} x {height} pixels, but {problem}") from None
        self.stored_pixels = width * height
        recipe = (_DECODING_VERSION, PIL.__version__, processor.resample, self.layout.resizes)
        shared = (sha256(file).digest(), salt, recipe, processor.mean, processor.std)
        self.digests = tuple(
            sha256(repr((shared, tile)).encode()).digest() for tile in self.layout.tiles
        )

    @property
    def tokens(self) -> int:
        return sum(tile.runs * tile.tokens for tile in self.layout.tiles)

    @property
    def resized_bytes(self) -> int:
        return sum(3 * tile.size[0] * tile.size[1] for tile in self.layout.tiles)

    def describe(self, tile: int, start: int, length: int) -> PromptImage:
        width, height = self.layout.tiles[tile].size
        return PromptImage(
            digest=self.digests[tile],
            height=height,
            width=width,
            start=start,
            length=length,
            mean=self._processor.mean,
            std=self._processor.std,
        )

    def pixels(self) -> list[Sequence[bytes]]:
        """Each tile's bytes, in pieces. It is slow, and mostly lets go of the GIL."""
        try:
            image = decode(self.file)
        except BadImage as problem:
            raise refusal(self.name, problem) from None
        for size in self.layout.resizes:
            image = self._resized(image, size)
        return [
            _pieces(self._resized(image.crop(tile.box) if tile.box else image, tile.size))
            for tile in self.layout.tiles
        ]

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self._processor.resample)


def _pieces(image: Image.Image) -> list[bytes]:
    width, height = image.size
    rows = max(1, _PIECE_BYTES // (3 * width))
    strips = ((0, top, width, min(top + rows, height)) for top in range(0, height, rows))
    return [image.crop(strip).tobytes() for strip in strips]
