"""A message's parts, in every dialect, with a record of what the model is not shown."""

import base64
import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from pelton.v1.text_pb2 import Chat, ChatMessage
from pelton_tokenizer.api.http.body import Body
from pelton_tokenizer.api.http.exchange import HttpError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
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


class Media(NamedTuple):
    """A part that is not text."""

    kind: str  # a key of _NOTES
    type: str  # as the dialect names it
    address: str = ""  # of an image
    low_detail: bool = False
    place: str = ""  # in the body, for errors
    is_new: bool = True  # False: its message came before others that were joined to it


class Content(NamedTuple):
    parts: tuple[str | Media, ...] = ()

    @property
    def text(self) -> str:
        """With a note in place of each other part."""
        return "\n".join(
            each if isinstance(each, str) else _NOTES[each.kind] for each in self.parts
        )

    def within(self, place: str, is_new: bool = True) -> "Content":
        return Content(
            tuple(
                each
                if isinstance(each, str)
                else each._replace(place=place + each.place, is_new=is_new)
                for each in self.parts
            )
        )


def said(text: str) -> Content:
    return Content((text,))


def read_content(content: Any) -> Content:
    """Text, a part, or a list of parts. Nothing is fetched or decoded here."""
    if isinstance(content, str):
        return said(content)
    if not isinstance(content, list | dict):
        raise ValueError("must be text or a list of parts")
    if isinstance(content, dict):
        return read_part(content)
    return joined([read_part(part).within(f"[{index}]") for index, part in enumerate(content)])


ContentField = Annotated[Content, PlainValidator(read_content)]


def joined(parts: list[Content]) -> Content:
    return Content(tuple(each for part in parts for each in part.parts))


def read_part(part: Any) -> Content:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise ValueError("a part must be an object with a `type`")
    match part:
        case _ if kind in (*_TEXT_TYPES, "refusal"):
            if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
                raise ValueError("a text part needs a string in `text`")
            return said(text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return said(f"[The tool {name} can now be called.]")
        case {"type": "search_result", "content": inner} | {"source": {"content": inner}}:
            return _titled(part, read_content(inner))
        case {"source": {"type": "text", "data": str(text)}}:
            return _titled(part, said(text))
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}} if (
            head := _TEXT_FILE.match(url)
        ):
            with suppress(ValueError):
                text = base64.b64decode(url[head.end() :]).decode("utf-8-sig")
                return _titled(part if "file_data" in part else part["file"], said(text))
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}} if url.startswith(
            "data:image/"
        ):
            return Content((Media("image", kind[:40], url),))
        case _ if kind.endswith(("_tool_use", "_tool_result")):
            return said(hosted_step(part))
    media = _MEDIA.get(kind, "unknown_part")
    address, low_detail = _image(part) if media == "image" else ("", False)
    return Content((Media(media, kind[:40], address, low_detail),))


def _image(part: dict[str, Any]) -> tuple[str, bool]:
    """Its address, which may be a `data:` one, and whether it asks for low detail."""
    inner = part.get("image_url") or part.get("source") or part.get("image") or part
    fields = inner if isinstance(inner, dict) else part | {"url": inner}
    address, data = fields.get("url"), fields.get("data")
    if isinstance(data, str):
        address = data if data.startswith("data:") else f"data:;base64,{data}"
    is_low = "low" in (part.get("detail"), fields.get("detail"))
    return address if isinstance(address, str) else "", is_low


def hosted_step(step: dict[str, Any]) -> str:
    """A call or a result of a hosted tool, from when the session ran on another server."""
    return f"[{json.dumps(_readable(step), ensure_ascii=False)}]"


class WithParts(Body):
    """A body that holds a chat."""

    @cached_property
    def sees_images(self) -> bool:
        """Set by the route. It is no field, so that no caller can set it."""
        return False


class ChatDraft:
    """Makes a Chat of contents, and notes what is left out of it."""

    def __init__(self, chat: Chat, body: WithParts) -> None:
        self.chat, self.left_out, self._sees_images = chat, body.left_out, body.sees_images
        self._unseen: dict[int, str] = {}  # the type of each message's first such part

    def add(self, role: str, content: Content, **fields: Any) -> ChatMessage:
        """Lines of text are joined. Nothing is put between text and an image."""
        shows_images = self._sees_images and role != "assistant"
        message, texts, length = self.chat.messages.add(role=role, **fields), [], 0
        for is_shown, run in groupby(content.parts, lambda part: shows_images and _is_image(part)):
            parts = tuple(run)
            media = [part for part in parts if isinstance(part, Media)]
            if is_shown:
                for each in media:
                    message.images.add(
                        url=each.address, offset=length, name=each.place, low_detail=each.low_detail
                    )
                continue
            texts.append(self.text(Content(parts)))
            length += len(texts[-1])
            if new := next((each for each in media if each.is_new), None):
                self._unseen.setdefault(len(self.chat.messages) - 1, new.type)
        message.content = "".join(texts)
        return message

    def text(self, content: Content) -> str:
        self.left_out.update(part.kind for part in content.parts if isinstance(part, Media))
        return content.text

    def finish(self, field: str) -> None:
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
                kind = self._unseen[turns[-1]]
                taken = "text and images" if self._sees_images else "text"
                raise HttpError(
                    f"the last user message has a part of type {kind!r}, which is not "
                    f"supported, since this model takes only {taken}: send the message without it",
                    param=field,
                )


def _is_image(part: str | Media) -> bool:
    return isinstance(part, Media) and part.kind == "image"


def _titled(part: dict[str, Any], content: Content) -> Content:
    heads = [part.get(key) for key in ("title", "filename", "source", "context")]
    return joined([*(said(head) for head in heads if isinstance(head, str)), content])


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("base64", "image_generation_call"):
        return {"type": value["type"]}
    return {key: _readable(item) for key, item in value.items() if not _OPAQUE.fullmatch(key)}
