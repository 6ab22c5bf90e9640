"""An image is a run of prompt positions whose embeddings a vision tower gives."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

CHANNELS = 3
DIGEST_BYTES = 32
_LEAST_STD, _LARGEST = 0.01, 1000  # so that every input of the tower is finite
_start, _end = attrgetter("start"), attrgetter("end")


@dataclass(frozen=True, slots=True)
class Image:
    """One input of the tower, already resized: a picture, or a tile of one."""

    height: int
    width: int
    start: int  # the position of its first token in the prompt
    length: int  # up to its last token, with any break tokens between its rows
    mean: Sequence[float]  # for red, green and blue: the tower takes (byte - mean) / std
    std: Sequence[float]
    pixels: bytes | bytearray = field(default=b"", repr=False)  # [height, width, 3]
    digest: bytes = b""  # stands for the pixels; empty, they are hashed

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def size(self) -> int:
        """Of its pixels, in bytes."""
        return self.height * self.width * CHANNELS

    @property
    def key(self) -> bytes:
        """Of all that the tower sees."""
        settings = array("f", [self.height, self.width, *self.mean, *self.std])
        return sha256(self.digest + settings.tobytes()).digest()

    def with_digest(self) -> "Image":
        return self if self.digest else replace(self, digest=sha256(self.pixels).digest())


class ImageRules(NamedTuple):
    """Which images a tower takes, and how they stand in a prompt."""

    token: int  # that holds the place of each of the tower's rows
    cell: int  # the side of the square of pixels that becomes one token
    sides: range  # the heights and widths that it takes
    most_tokens: int
    has_breaks: bool = False  # another token lies between one row of cells and the next

    def grid(self, image: Image) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        return image.height // self.cell, image.width // self.cell

    def tokens(self, image: Image) -> int:
        return math.prod(self.grid(image))

    def fault(self, image: Image, prompt_ids: Sequence[int], earliest: int) -> str | None:
        """What is wrong with an image that may start no sooner than `earliest`."""
        return self._fault_of_pixels(image) or self._fault_of_place(image, prompt_ids, earliest)

    def _fault_of_pixels(self, image: Image) -> str | None:
        size, sides = f"is {image.width} by {image.height} pixels", self.sides
        if image.height not in sides or image.width not in sides:
            allowed = f"a multiple of {sides.step} up to {sides[-1]}" if sides[1:] else sides[0]
            return f"{size}, but each side must be {allowed}"
        if (tokens := self.tokens(image)) > self.most_tokens:
            return f"{size}, which make {tokens} tokens, but the limit is {self.most_tokens}"
        if (image.pixels or not image.digest) and len(image.pixels) != image.size:
            return f"{size}, which take {image.size} bytes, but has {len(image.pixels)}"
        for name, low, high in (("mean", -_LARGEST, _LARGEST), ("std", _LEAST_STD, _LARGEST)):
            values = list(getattr(image, name))
            if len(values) != CHANNELS or not all(low <= value <= high for value in values):
                return (
                    f"has {name} {values!s:.80}, but needs {CHANNELS} values from {low} to {high}"
                )
        return None

    def _fault_of_place(self, image: Image, prompt_ids: Sequence[int], earliest: int) -> str | None:
        rows, columns = self.grid(image)
        stride = columns + self.has_breaks
        if image.length != (length := (rows - 1) * stride + columns):
            return f"has length {image.length}, but its size calls for {length}"
        if image.start < earliest:
            return f"starts at {image.start}, but must start at {earliest} or later"
        if image.end >= len(prompt_ids):
            return f"ends at {image.end}, but a token of the prompt must follow it"
        for first in range(image.start, image.end, stride):
            if prompt_ids[first : first + columns].count(self.token) != columns:
                return f"needs the image token {self.token} at {first} to {first + columns - 1}"
        return None


def images_between(images: Sequence[Image], start: int, end: int) -> Sequence[Image]:
    """Those that have one of the positions from `start` and before `end`."""
    return images[bisect_right(images, start, key=_end) : bisect_left(images, end, key=_start)]


def keys_starting_between(images: Sequence[Image], start: int, end: int) -> bytes:
    """What tells these positions from the same tokens with other images."""
    starting = (each for each in images_between(images, start, end) if each.start >= start)
    return b"".join(each.key + each.start.to_bytes(4, "little") for each in starting)


def first_difference(own: Sequence[Image], other: Sequence[Image]) -> int | None:
    """The first position at which two prompts have different images."""
    for first, second in zip_longest(own, other):
        if not (first and second and (first.start, first.key) == (second.start, second.key)):
            return min(each.start for each in (first, second) if each)
    return None
