"""Messages with images, from files, addresses, or parts in OpenAI's form."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from pelton.v1.text_pb2 import ChatMessage, Image


class PillowImage(Protocol):
    def save(self, fp: Any, format: str, **params: Any) -> None: ...
    def getexif(self) -> Any: ...


# A string is a `data:` or web address. Only a Path is read from this machine, so that messages
# which an application passes on cannot name its files.
ImageLike = Image | bytes | str | os.PathLike[str] | PillowImage


def image_message(image: ImageLike) -> Image:
    if isinstance(image, Image):
        return image
    if isinstance(image, bytes | bytearray):
        return Image(data=bytes(image))
    if isinstance(image, str):
        return Image(url=image)
    if isinstance(image, os.PathLike):
        path = Path(image)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ValueError(f"the image {path} cannot be read: {error.strerror}") from None
        return Image(data=data, name=path.name.encode(errors="replace").decode())
    if not hasattr(image, "getexif"):
        kind = type(image).__name__
        raise TypeError(f"an image must be bytes, a Path, an address or Pillow's, not a {kind}")
    file = io.BytesIO()
    image.save(file, "TIFF", compression="tiff_lzw", exif=image.getexif())  # holds every mode
    return Image(data=file.getvalue())


def chat_message(fields: Mapping[str, Any]) -> ChatMessage:
    """Its `images` come before its `content`, which may be a list of texts and images."""
    content = fields.get("content") or ""
    message = ChatMessage(**{k: v for k, v in fields.items() if k not in ("content", "images")})
    message.images.extend(map(image_message, fields.get("images") or ()))
    text, follows_text = "", False
    for part in map(_part, content if isinstance(content, list | tuple) else [content]):
        if isinstance(part, str):
            text += f"\n{part}" if follows_text else part
        else:
            message.images.append(part)
            message.images[-1].offset = len(text)
        follows_text = isinstance(part, str)
    message.content = text
    return message


def _part(part: Any) -> str | Image:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} as given}:
            return Image(url=url, low_detail=given.get("detail") == "low")
        case {"type": "image_url", "image_url": image} | {"type": "image", "image": image}:
            return image_message(image)
        case {"type": kind}:
            raise ValueError(f"a part of type {kind!r} is not supported: use text or image_url")
    return image_message(part)
