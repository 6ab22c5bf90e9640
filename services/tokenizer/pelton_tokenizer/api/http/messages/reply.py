"""Pieces as a message's content blocks, and the events that build them."""

import json
from typing import Any

from pelton.v1.common_pb2 import End, FinishReason
from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.api.http.blocks import BlockReply, Events, Kind
from pelton_tokenizer.api.http.body import JsonObject

_SIGNATURE = "unsigned"  # never checked, but clients drop a thinking block that has none
_TYPES = {"reasoning": "thinking", "text": "text"}
_STOP_REASONS = {
    FinishReason.FINISH_REASON_STOP: "end_turn",
    FinishReason.FINISH_REASON_LENGTH: "max_tokens",
    FinishReason.FINISH_REASON_TOOL_CALLS: "tool_use",
}


class MessagesReply(BlockReply):
    def idle_chunk(self, index: int) -> JsonObject:
        return {"type": "ping"}

    def _document(self, end: End | None) -> JsonObject:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [*self._blocks],
            **self._stop(end or End()),
            "usage": self._usage(end or End()),
        }

    def _begin(self) -> Events:
        yield {"type": "message_start", "message": self._document(None)}

    def _open_block(self, kind: Kind) -> Events:
        yield self._event("start", content_block=_block(kind, "", ""))

    def _delta(self, kind: Kind, text: str) -> JsonObject:
        return self._event("delta", delta={"type": f"{_TYPES[kind]}_delta", _TYPES[kind]: text})

    def _close_block(self, kind: Kind, text: str, end: End | None) -> Events:
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self._blocks.append(_block(kind, text, _SIGNATURE))

    def _call(self, call: ToolCall) -> Events:
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block={**block, "input": {}})
        yield self._event(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments}
        )
        yield self._event("stop")
        self._blocks.append({**block, "input": json.loads(call.arguments)})

    def _end(self, end: End) -> Events:
        yield {"type": "message_delta", "delta": self._stop(end), "usage": self._usage(end)}
        yield {"type": "message_stop"}

    def _event(self, stage: str, **fields: Any) -> JsonObject:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}

    def _stop(self, end: End) -> JsonObject:
        reason = _STOP_REASONS.get(end.reason)
        if reason == "end_turn" and end.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop}
        room = self._generation.prompts[0].room
        if reason == "max_tokens" and room <= end.usage.completion_tokens < self._body.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, end: End) -> JsonObject:
        """Anthropic's input_tokens leaves out those that came from the cache."""
        cached = self._generation.cached_tokens[0]
        return {
            "input_tokens": len(self._generation.prompts[0].ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": end.usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": end.usage.reasoning_tokens},
        }


def _block(kind: Kind, text: str, signature: str) -> JsonObject:
    extras = {"signature": signature} if kind == "reasoning" else {}
    return {"type": _TYPES[kind], _TYPES[kind]: text, **extras}
