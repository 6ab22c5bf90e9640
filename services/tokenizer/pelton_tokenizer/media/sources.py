"""Takes the images out of a chat. No path is ever opened."""

import binascii
import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from pelton.v1.text_pb2 import Chat, Image
from pelton_common.errors import RequestError
from pelton_tokenizer.limits import check_limit
from pelton_tokenizer.media.limits import MAX_IMAGES
from pelton_tokenizer.media.picture import refusal

_DATA = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_WEB = re.compile(r"\s*https?://", re.IGNORECASE)
_MAX_ADDRESS_CHARS = 8192
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Source(NamedTuple):
    name: str
    content: bytes | str  # the file, or its web address
    low_detail: bool


def has_images(chat: Chat) -> bool:
    return any(message.images for message in chat.messages)


def take_sources(chat: Chat) -> list[Source]:
    """In order. The chat keeps only their places, so it is cheap to measure and to copy."""
    check_limit("the number of images", sum(len(m.images) for m in chat.messages), MAX_IMAGES)
    sources = []
    for index, message in enumerate(chat.messages):
        if message.images and message.role == "assistant":
            raise RequestError(f"messages[{index}] is an assistant's, so it cannot hold images")
        length, earliest = len(message.content) if message.images else 0, 0
        for place, image in enumerate(message.images):
            name = image.name or f"messages[{index}].images[{place}]"
            if not earliest <= image.offset <= length:
                raise refusal(name, f"has the offset {image.offset}, not {earliest} to {length}")
            earliest = image.offset
            sources.append(Source(name, _content(name, image), image.low_detail))
            image.ClearField("source")
    return sources


def _content(name: str, image: Image) -> bytes | str:
    if image.HasField("data"):
        return image.data
    if not (url := image.url):
        raise refusal(name, "has neither data nor an address: pelton stores no files")
    if head := _DATA.match(url):
        return _inline_file(name, head[1], url[head.end() :].encode())
    if not _WEB.match(url):
        raise refusal(
            name,
            "is neither inline nor a web address, and local paths are never read: "
            "send the file itself, as in data:image/png;base64,...",
        )
    if len(url) > _MAX_ADDRESS_CHARS:
        raise refusal(name, f"has an address past the limit of {_MAX_ADDRESS_CHARS} characters")
    return url.strip()


def _inline_file(name: str, media_type: str, text: bytes) -> bytes:
    """Base64 may be wrapped, unpadded, percent-encoded or in its URL-safe alphabet."""
    if b"%" in text:
        text = unquote_to_bytes(text)
    if "base64" not in media_type.lower():
        return text
    if b"-" in text or b"_" in text:
        text = text.translate(_FROM_URL_SAFE)
    try:
        return binascii.a2b_base64(text if text.endswith(b"=") else text + b"==")
    except binascii.Error:
        raise refusal(name, "is damaged: its base64 is cut short or invalid") from None
