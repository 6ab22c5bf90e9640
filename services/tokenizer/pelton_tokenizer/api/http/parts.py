"""A message's parts as text, in every dialect, with a record of what the model is not shown."""

import base64
import json
import re
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from pelton.v1.text_pb2 import Chat, ChatMessage
from pelton_tokenizer.api.http.exchange import HttpError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "file"),
}
_NOTES = {
    "image": "[An image was left out: this model cannot see images.]",
    "audio": "[A recording was left out: this model cannot hear.]",
    "video": "[A video was left out: this model cannot see videos.]",
    "file": "[A file was left out: this model reads only text.]",
    "unknown_part": "[A part that is not text was left out.]",
}
_TEXT_FILE = re.compile(r"data:(?:text/[^,;]*|application/(?:json|xml))(?:;[^,;]*)?;base64,")
_OPAQUE = re.compile("encrypted_.*|(.*_)?id|cache_control|status")


class Content(NamedTuple):
    text: str = ""
    unseen: tuple[tuple[str, str], ...] = ()  # of each part with no text: its kind and its type


def read_content(content: Any) -> Content:
    """Text, a part, or a list of parts. Nothing is ever fetched."""
    if isinstance(content, str):
        return Content(content)
    if not isinstance(content, list | dict):
        raise ValueError("must be text or a list of parts")
    parts = list(map(read_part, content if isinstance(content, list) else [content]))
    return joined(parts)


ContentField = Annotated[Content, PlainValidator(read_content)]


def joined(parts: list[Content]) -> Content:
    unseen = tuple(each for part in parts for each in part.unseen)
    return Content("\n".join(part.text for part in parts), unseen)


def read_part(part: Any) -> Content:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise ValueError("a part must be an object with a `type`")
    match part:
        case _ if kind in (*_TEXT_TYPES, "refusal"):
            if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
                raise ValueError("a text part needs a string in `text`")
            return Content(text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return Content(f"[The tool {name} can now be called.]")
        case {"type": "search_result", "content": inner} | {"source": {"content": inner}}:
            return _titled(part, read_content(inner))
        case {"source": {"type": "text", "data": str(text)}}:
            return _titled(part, Content(text))
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}} if (
            head := _TEXT_FILE.match(url)
        ):
            with suppress(ValueError):
                text = base64.b64decode(url[head.end() :]).decode("utf-8-sig")
                return _titled(part if "file_data" in part else part["file"], Content(text))
        case _ if kind.endswith(("_tool_use", "_tool_result")):
            return Content(hosted_step(part))
    media = _MEDIA.get(kind, "unknown_part")
    return Content(_NOTES[media], ((media, kind[:40]),))


def hosted_step(step: dict[str, Any]) -> str:
    """A call or a result of a hosted tool, from when the session ran on another server."""
    return f"[{json.dumps(_readable(step), ensure_ascii=False)}]"


class ChatDraft:
    """Makes a Chat of contents, and notes what is left out of it."""

    def __init__(self, chat: Chat, left_out: set[str]) -> None:
        self.chat, self.left_out = chat, left_out
        self._unseen: dict[int, tuple[str, str]] = {}  # the first of each message

    def add(self, role: str, content: Content, **fields: Any) -> ChatMessage:
        if content.unseen:
            self._unseen[len(self.chat.messages)] = content.unseen[0]
        return self.chat.messages.add(role=role, content=self.text(content), **fields)

    def text(self, content: Content) -> str:
        self.left_out.update(kind for kind, _ in content.unseen)
        return content.text

    def finish(self, field: str) -> Chat:
        """Only what the user has just sent is refused, since only that can be taken back.

        Some agents relay a tool's picture in a user's message, right after the tool's result.
        """
        roles = [message.role for message in self.chat.messages]
        turns = [at for at, role in enumerate(roles) if role != "system"]
        if self.chat.continue_final_message:
            turns = turns[:-1]
        if turns and roles[turns[-1]] == "user" and turns[-1] in self._unseen:
            before = next((roles[at] for at in reversed(turns) if roles[at] != "user"), "")
            if before != "tool":
                kind = self._unseen[turns[-1]][1]
                raise HttpError(
                    f"the last user message has a part of type {kind!r}, which is not "
                    "supported, since this model takes only text: send the message without it",
                    param=field,
                )
        return self.chat


def _titled(part: dict[str, Any], content: Content) -> Content:
    heads = [part.get(key) for key in ("title", "filename", "source", "context")]
    return joined([*(Content(head) for head in heads if isinstance(head, str)), content])


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("base64", "image_generation_call"):
        return {"type": value["type"]}
    return {key: _readable(item) for key, item in value.items() if not _OPAQUE.fullmatch(key)}
