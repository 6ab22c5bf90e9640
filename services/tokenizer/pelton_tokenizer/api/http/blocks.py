"""A reply that is a row of blocks, each opened, filled and closed: reasoning, text, then calls."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

from pelton.v1.common_pb2 import End
from pelton.v1.text_pb2 import GenerateResponse, ToolCall
from pelton_tokenizer.api.http.body import JsonObject
from pelton_tokenizer.api.http.dialect import Reply

Kind = Literal["reasoning", "text"]
Events = Iterator[JsonObject]


class BlockReply(Reply):
    """Calls wait for the end, so the blocks are the same however the tokens were grouped."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._blocks: list[JsonObject] = []  # those that are closed
        self._begun = False
        self._open: Kind | None = None
        self._texts: list[str] = []  # of the open block
        self._calls: list[ToolCall] = []

    def whole(self, completions: list[GenerateResponse]) -> JsonObject:
        deque(self.chunks(completions), maxlen=0)
        return self._document(completions[0].end)

    def chunks(self, pieces: list[GenerateResponse]) -> Events:
        if not self._begun:
            self._begun = True
            yield from self._begin()
        for piece in pieces:
            yield from self._write("reasoning", piece.reasoning)
            yield from self._write("text", piece.text)
            self._calls += piece.tool_calls
            if piece.HasField("end"):
                yield from self._close(None if self._calls else piece.end)
                for call in self._calls:
                    yield from self._call(call)
                yield from self._end(piece.end)

    def _write(self, kind: Kind, text: str) -> Events:
        if text:
            if kind != self._open:
                yield from self._close(None)
                self._open, self._texts = kind, []
                yield from self._open_block(kind)
            self._texts.append(text)
            yield self._delta(kind, text)

    def _close(self, end: End | None) -> Events:
        if self._open is not None:
            yield from self._close_block(self._open, "".join(self._texts), end)

    def _document(self, end: End | None) -> JsonObject:
        """The reply so far, with the closed blocks."""
        raise NotImplementedError

    def _begin(self) -> Events:
        raise NotImplementedError

    def _open_block(self, kind: Kind) -> Events:
        raise NotImplementedError

    def _delta(self, kind: Kind, text: str) -> JsonObject:
        raise NotImplementedError

    def _close_block(self, kind: Kind, text: str, end: End | None) -> Events:
        """`end` is given with the reply's last block."""
        raise NotImplementedError

    def _call(self, call: ToolCall) -> Events:
        raise NotImplementedError

    def _end(self, end: End) -> Events:
        raise NotImplementedError
