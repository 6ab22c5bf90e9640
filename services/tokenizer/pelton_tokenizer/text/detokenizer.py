"""The one path from generated IDs to text: bytes, characters, stop strings, tool calls.

What comes out does not depend on how the IDs were grouped on their way in.
"""

import codecs
from collections.abc import Sequence

from pelton.v1.common_pb2 import FinishReason
from pelton.v1.text_pb2 import GenerateResponse
from pelton_tokenizer.text.stops import StopScanner
from pelton_tokenizer.text.tool_calls import HermesParser, LlamaParser
from pelton_tokenizer.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        call_parser: HermesParser | LlamaParser | None = None,
        single_call: bool = False,
        *,
        keep_stop: bool = False,
        keep_special: bool = False,
    ) -> None:
        self.tokens = 0  # passed on so far
        self._text_bytes = vocabulary.all_bytes if keep_special else vocabulary.text_bytes
        self._decode = _Utf8Decoder("replace").decode
        self._stops = StopScanner(vocabulary, stops, keep_stop) if stops else None
        self._keep_stop = keep_stop
        self._min_tokens = min_tokens
        self._call_parser = call_parser
        self._single_call = single_call
        self._called = False

    def push(self, ids: list[int], ending: FinishReason.ValueType | None) -> GenerateResponse:
        """Return the piece that these IDs make. `ending` is the engine's, if they are its last.

        The piece has `end.reason` set if the completion is over, and then may omit some IDs.
        """
        stopped = ending == FinishReason.FINISH_REASON_STOP
        # The token that stopped the engine is not text, even if it is no control token.
        spoken = ids[:-1] if stopped and not self._keep_stop else ids
        piece = GenerateResponse()
        texts = []
        if self._stops is None and self._call_parser is None:
            texts.append(self._decode(self._text_bytes(spoken), ending is not None))
        else:
            for count, id in enumerate(spoken, 1):
                text = self._decode(self._text_bytes((id,)))
                texts.append(self._filter(id, text, self.tokens + count, False, piece))
                if piece.HasField("end"):
                    ids, ending = ids[:count], None
                    break
            if ending is not None:
                texts.append(self._filter(None, self._decode(b"", True), self.tokens, True, piece))

        self.tokens += len(ids)
        piece.token_ids.extend(ids)
        piece.text = "".join(texts)
        if ending is not None and not piece.HasField("end"):
            piece.end.reason = ending
        if self._called and piece.end.reason == FinishReason.FINISH_REASON_STOP:
            piece.end.reason = FinishReason.FINISH_REASON_TOOL_CALLS
        return piece

    def _filter(
        self, id: int | None, text: str, count: int, final: bool, piece: GenerateResponse
    ) -> str:
        """Pass on the text of token number `count`, noting calls and a stop in `piece`."""
        if self._stops is not None and (final or count >= self._min_tokens):
            text, stopped = self._stops.split(id, text, final)
            if stopped:
                piece.end.reason, final = FinishReason.FINISH_REASON_STOP, True
        if self._call_parser is not None:
            text, calls = self._call_parser.feed(text, final)
            if calls:
                self._called = True
                piece.tool_calls.extend(calls[:1] if self._single_call else calls)
                if self._single_call:
                    piece.end.reason = FinishReason.FINISH_REASON_STOP
        return text
