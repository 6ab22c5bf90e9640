"""Carries a chat's images through the mending of its history, to their places in the template."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress

from pelton.v1.text_pb2 import ChatMessage
from pelton_common.errors import RequestError
from pelton_tokenizer.chat.capabilities import calls_message
from pelton_tokenizer.chat.parsers.base import Message
from pelton_tokenizer.chat.template import ChatTemplate, text_part
from pelton_tokenizer.media.processor import Processor

# While messages are joined and moved, an image is a mark in their text that no caller can write.
_SECRET = secrets.token_hex(12)
_MARK = re.compile(rf"{_SECRET}(\d+);")
_IMAGE = {"type": "image"}
_SIGN = "Zq7"


def with_marks(history: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Each image becomes a mark with its number in the chat."""
    marked, number = list(history), 0
    for index, message in enumerate(history):
        if not message.images:
            continue
        content, pieces, done = message.content, [], 0
        for image in message.images:
            pieces += [content[done : image.offset], f"{_SECRET}{number};"]
            done, number = image.offset, number + 1
        marked[index] = copy = ChatMessage()
        copy.CopyFrom(message)
        copy.content = "".join([*pieces, content[done:]])
    return marked


class ImageParts:
    """Where a template writes images itself it gets parts. Elsewhere they are spelt in the text."""

    def __init__(self, template: ChatTemplate, processor: Processor) -> None:
        self._spelling = processor.placeholder.join(processor.wrapping)
        user, parts = {"role": "user", "content": "hi"}, [text_part(_SIGN), _IMAGE]
        result = {"role": "tool", "tool_call_id": "call00000", "content": parts}
        probes = {"user": [user | {"content": parts}], "tool": [user, calls_message("a"), result]}
        self._roles = set()
        for role, messages in probes.items():
            with suppress(RequestError):
                text = template.render(messages, [], {})
                if _SIGN in text and text.count(processor.placeholder) == 1:
                    self._roles.add(role)

    def unmark(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Also returns the images' numbers, in the order in which they now stand."""
        unmarked = []
        order: list[int] = []
        for message in messages:
            pieces = _MARK.split(message["content"])
            texts, numbers = pieces[::2], pieces[1::2]
            order += map(int, numbers)
            if numbers and message["role"] in self._roles:
                parts = [part for text in texts for part in (_IMAGE, text_part(text))][1:]
                message = message | {"content": [part for part in parts if part.get("text") != ""]}
            elif numbers:
                message = message | {"content": self._spelling.join(texts)}
            unmarked.append(message)
        return unmarked, order
