"""Pieces as a response's items, and the numbered events that build them."""

import itertools
import json
import secrets
import time
from collections.abc import Iterable
from typing import Any

from pelton.v1.common_pb2 import End, FinishReason
from pelton.v1.text_pb2 import ToolCall
from pelton_common.errors import RequestError
from pelton_tokenizer.api.http.blocks import BlockReply, Events, Kind
from pelton_tokenizer.api.http.body import JsonObject
from pelton_tokenizer.api.http.responses.body import ResponsesBody
from pelton_tokenizer.chat.tools import INPUT

_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesReply(BlockReply):
    _body: ResponsesBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        body = self._body
        self._numbers = itertools.count()
        self._item: JsonObject = {}  # the open one, as it was announced
        self._envelope = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "store": False,
            "error": None,
            "tools": [tool.echo() for tool in body.tools],
            "tool_choice": _echo_choice(body),
            **body.model_dump(include={"instructions", "max_output_tokens", "parallel_tool_calls"}),
            **body.model_dump(include={"temperature", "top_p"}),
        }

    def idle_chunk(self, index: int) -> JsonObject:
        return self._event("in_progress", response=self._document(None))

    def failure_chunks(self, error: RequestError, body: JsonObject) -> Iterable[JsonObject]:
        yield {**body["error"], "type": "error", "sequence_number": next(self._numbers)}
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._event("failed", response=self._document(None) | failure)

    def _document(self, end: End | None) -> JsonObject:
        status = "in_progress" if end is None else _status(end)
        return {
            **self._envelope,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [*self._blocks],
            "usage": None if end is None else _usage(end),
        }

    def _begin(self) -> Events:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._document(None))

    def _open_block(self, kind: Kind) -> Events:
        if kind == "reasoning":
            yield self._add_item("rs", type="reasoning", summary=[], content=[])
        else:
            yield self._add_item("msg", type="message", role="assistant", content=[])
        yield self._item_event("content_part.added", content_index=0, part=_part(kind, ""))

    def _delta(self, kind: Kind, text: str) -> JsonObject:
        return self._text_event(kind, "delta", delta=text)

    def _close_block(self, kind: Kind, text: str, end: End | None) -> Events:
        part = _part(kind, text)
        yield self._text_event(kind, "done", text=text)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._finish_item(content=[part], status="completed" if end is None else _status(end))

    def _call(self, call: ToolCall) -> Events:
        names, value = {"name": call.name}, call.arguments
        prefix, kind, key = "fc", "function_call", "arguments"
        if tool := self._body.offered.get(call.name):
            names = {"name": tool.entry.name}
            names |= {"namespace": tool.namespace} if tool.namespace else {}
            text = json.loads(value).get(INPUT)
            if tool.entry.type == "custom":
                prefix, kind, key = "ctc", "custom_tool_call", "input"
                value = text if isinstance(text, str) else value
        yield self._add_item(prefix, type=kind, call_id=call.id, **names, **{key: ""})
        yield self._item_event(f"{kind}_{key}.delta", delta=value)
        yield self._item_event(f"{kind}_{key}.done", name=names["name"], **{key: value})
        yield self._finish_item(status="completed", **{key: value})

    def _end(self, end: End) -> Events:
        yield self._event(_status(end), response=self._document(end))

    def _add_item(self, prefix: str, **fields: Any) -> JsonObject:
        self._item = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        return self._event("output_item.added", output_index=len(self._blocks), item=self._item)

    def _finish_item(self, **fields: Any) -> JsonObject:
        item, index = self._item | fields, len(self._blocks)
        self._blocks.append(item)
        return self._event("output_item.done", output_index=index, item=item)

    def _text_event(self, kind: Kind, stage: str, **fields: Any) -> JsonObject:
        fields |= {"logprobs": []} if kind == "text" else {}
        return self._item_event(f"{_PART_TYPES[kind]}.{stage}", content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> JsonObject:
        return self._event(name, item_id=self._item["id"], output_index=len(self._blocks), **fields)

    def _event(self, name: str, /, **fields: Any) -> JsonObject:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _echo_choice(body: ResponsesBody) -> Any:
    choice = body.tool_choice
    if isinstance(choice, str):
        return choice
    mode = {"mode": choice.mode} if choice.type == "allowed_tools" else {}
    return choice.model_dump(exclude_unset=True) | mode


def _part(kind: Kind, text: str) -> JsonObject:
    extras: JsonObject = {"annotations": [], "logprobs": []} if kind == "text" else {}
    return {"type": _PART_TYPES[kind], "text": text, **extras}


def _status(end: End) -> str:
    return "incomplete" if end.reason == FinishReason.FINISH_REASON_LENGTH else "completed"


def _usage(end: End) -> JsonObject:
    usage = end.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
