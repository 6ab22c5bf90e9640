"""The pixels that the loop's process keeps. The frontend decides which."""

from dataclasses import replace

from pelton_engine.core.request import Request
from pelton_engine.service.pipe import DropPixels, PixelPiece


class PixelStore:
    def __init__(self) -> None:
        self._pixels: dict[bytes, bytearray] = {}

    def apply(self, command: PixelPiece | DropPixels) -> None:
        if isinstance(command, DropPixels):
            for digest in command.digests:
                self._pixels.pop(digest, bytearray()).clear()  # an ended request may refer to it
            return
        digest, offset, data = command
        self._pixels.setdefault(digest, bytearray())[offset : offset + len(data)] = data

    def attach(self, request: Request) -> Request:
        if not request.images:
            return request
        images = (replace(each, pixels=self._pixels[each.digest]) for each in request.images)
        return replace(request, images=tuple(images))
