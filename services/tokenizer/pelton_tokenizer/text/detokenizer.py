"""The one path from generated IDs to text: bytes, characters, stop strings, the splitter.

What comes out does not depend on how the IDs were grouped on their way in.
"""

import codecs
from collections.abc import Sequence

from pelton.v1.common_pb2 import FinishReason
from pelton.v1.text_pb2 import GenerateResponse
from pelton_tokenizer.chat.calls.held import Ending
from pelton_tokenizer.chat.splitter import Splitter
from pelton_tokenizer.text.marker_tokens import hidden
from pelton_tokenizer.text.stops import StopScanner
from pelton_tokenizer.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        splitter: Splitter | None = None,
        single_call: bool = False,
        *,
        keep_stop: bool = False,
        keep_special: bool = False,
    ) -> None:
        self.tokens = 0  # passed on so far
        self.reasoning_tokens = 0
        self._text_bytes = vocabulary.all_bytes if keep_special else vocabulary.text_bytes
        self._decode = _Utf8Decoder("replace").decode
        self._stops = StopScanner(vocabulary, stops, keep_stop) if stops else None
        self._keep_stop = keep_stop
        self._min_tokens = min_tokens
        self._splitter = splitter
        self._stand_ins = splitter.markers.stand_ins if splitter else {}
        self._control_tokens = vocabulary.control_tokens
        self._ending = Ending.CUT
        self._single_call = single_call
        self._called = False
        self._reasoning: list[str] = []  # for the next piece

    def push(self, ids: list[int], ending: FinishReason.ValueType | None) -> GenerateResponse:
        """Return the piece that these IDs make. `ending` is the engine's, if they are its last.

        The piece has `end.reason` set if the completion is over, and then may omit some IDs.
        """
        # Looking an enum's value up is slow.
        stopped = ending is not None and ending == FinishReason.FINISH_REASON_STOP
        # The token that stopped the engine is not text, even if it is no control token.
        spoken = ids[:-1] if stopped and not self._keep_stop else ids
        piece = GenerateResponse()
        texts = []
        if self._stops is None and self._splitter is None:
            texts.append(self._decode(self._text_bytes(spoken), ending is not None))
        else:
            for count, id in enumerate(spoken, 1):
                # No character goes on across a marker.
                text = self._decode(self._text_bytes((id,)), id in self._stand_ins)
                texts.append(self._filter(id, text, self.tokens + count, False, piece))
                if piece.HasField("end"):
                    ids, ending = ids[:count], None
                    break
            if ending is not None:
                self._ending = Ending.ENDED if stopped else Ending.CUT
                texts.append(self._filter(None, self._decode(b"", True), self.tokens, True, piece))

        self.tokens += len(ids)
        piece.token_ids.extend(ids)
        piece.text = "".join(texts)
        if self._reasoning:
            piece.reasoning, self._reasoning = "".join(self._reasoning), []
        if ending is not None and not piece.HasField("end"):
            piece.end.reason = ending
        if self._called and piece.end.reason == FinishReason.FINISH_REASON_STOP:
            piece.end.reason = FinishReason.FINISH_REASON_TOOL_CALLS
        return piece

    def _filter(
        self, id: int | None, text: str, count: int, final: bool, piece: GenerateResponse
    ) -> str:
        """Pass on the text of token number `count`, noting calls and a stop in `piece`."""
        splitter, marker = self._splitter, self._stand_ins.get(id)
        if id in self._control_tokens and splitter and splitter.holding and not (marker or text):
            marker = hidden(self._control_tokens[id])
        if self._stops is not None and splitter and splitter.thinking and splitter.apart:
            text = self._stops.split(None, "", True)[0] + text  # stops are for the answer
        elif self._stops is not None and (final or count >= self._min_tokens):
            text, stopped = self._stops.split(id, text, final or marker is not None)
            if stopped:
                piece.end.reason, final, marker = FinishReason.FINISH_REASON_STOP, True, None
                piece.end.stop = self._stops.found
        if marker and id is not None:
            text = text.removesuffix(self._text_bytes((id,)).decode()) + marker
        return self._split(splitter, text, final, piece) if splitter else text

    def _split(self, splitter: Splitter, text: str, final: bool, piece: GenerateResponse) -> str:
        was_thinking = splitter.thinking
        parts = splitter.feed(text, self._ending if final else Ending.OPEN)
        self.reasoning_tokens += was_thinking and splitter.thinking and not final
        self._reasoning.append(parts.reasoning)
        if parts.calls:
            self._called = True
            piece.tool_calls.extend(parts.calls[:1] if self._single_call else parts.calls)
            if self._single_call:
                piece.end.reason = FinishReason.FINISH_REASON_STOP
        return parts.text
