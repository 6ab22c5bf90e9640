"""Turn a request's input into token IDs.

The template adds the special tokens of a chat, the tokenizer those of a plain prompt, and nobody
adds any to IDs. Nothing that a chat holds can become a control token.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from pelton.v1.text_pb2 import GenerateRequest
from pelton_common.errors import CheckpointError, RequestError
from pelton_common.retrieval import GENERATE, read_retrieval
from pelton_tokenizer.chat.format import ChatFormat, ReplyPlan
from pelton_tokenizer.chat.parsers.base import THINK_TAGS
from pelton_tokenizer.chat.parsers.hermes import Hermes
from pelton_tokenizer.chat.template import NO_TEMPLATE, load_templates
from pelton_tokenizer.limits import (
    MAX_TEXT_BYTES,
    MAX_TOKENIZED,
    ContextOverflow,
    check_chat,
    check_context,
    check_limit,
)
from pelton_tokenizer.media.picture import Picture
from pelton_tokenizer.media.placement import ImagePlacer, PlacedImage, load_placer
from pelton_tokenizer.retrieval.inputs import InputBuilder
from pelton_tokenizer.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_SLICE_CHARS = 1 << 16
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
# Models write these, and templates look for them in what was written.
_REPLY_MARKERS = THINK_TAGS.tokens + Hermes.call_tokens
_ALL_TEXT = ReplyPlan()


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Sequence[int]
    reply: ReplyPlan = _ALL_TEXT
    offsets: Sequence[int] = ()  # of a scored text: where each token starts
    room: int = MAX_TOKENIZED  # the tokens that it leaves of the context
    images: Sequence[PlacedImage] = ()


class PromptBuilder:
    def __init__(
        self,
        folder: Path,
        template_file: str | None = None,
        day: date | None = None,
        default_variables: Mapping[str, Any] | None = None,
        constrain_calls: bool = True,
        image_settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._constrain_calls = constrain_calls
        self.vocabulary = Vocabulary(folder)
        self.template, self._tool_template = load_templates(
            folder, template_file, self.vocabulary.named_tokens, day
        )
        self.placer: ImagePlacer | None = None
        self.why_no_images = "this model takes only text"
        try:
            self.placer = load_placer(folder, self.vocabulary, image_settings or {})
        except CheckpointError as error:  # its text is still served
            if image_settings:
                raise CheckpointError(f"--mm-processor-kwargs cannot be used: {error}") from None
            self.why_no_images = "the checkpoint's image settings are unusable (see the log)"
            log.warning("images will be refused: %s", error)
        processor = self.placer.processor if self.placer else None
        self._formats = {}
        for template in filter(None, {self.template, self._tool_template}):
            self.vocabulary.reserve_markers(template.own_text(), but=_REPLY_MARKERS)
            self._formats[template] = ChatFormat(
                template, self.vocabulary, default_variables or {}, processor
            )
        retrieval = read_retrieval(folder)
        self.task = retrieval.task if retrieval else GENERATE
        self.inputs = retrieval and InputBuilder(retrieval, self.vocabulary, self.template)

    def build(
        self, request: GenerateRequest, context: int | None = None, pictures: Sequence[Picture] = ()
    ) -> Prompt:
        """With a `context`, a prompt that leaves too little of it for the output is refused.

        `pictures` are those of a chat's images, in order.
        """
        match request.WhichOneof("input"):
            case "prompt":
                prompt = self._build_text(request, context)
            case "chat":
                prompt = self._build_chat(request, context, pictures)
            case "token_ids":
                prompt = Prompt(request.token_ids.ids)
            case _:
                raise RequestError("the request has no input: set prompt, chat or token_ids")
        if context is not None:
            check_context(len(prompt.ids), request, context)
            prompt = replace(prompt, room=context - len(prompt.ids))
        elif len(prompt.ids) > MAX_TOKENIZED:
            raise _too_long(None)
        return prompt

    def _build_text(self, request: GenerateRequest, context: int | None) -> Prompt:
        text, add_start = request.prompt, not request.no_start_token
        ids = self._encode(text, add_start, context)
        if request.params.HasField("prompt_logprobs"):
            return Prompt(ids, offsets=self.vocabulary.offsets(text, add_start=add_start))
        return Prompt(ids)

    def _encode(self, text: str, add_start: bool, context: int | None) -> list[int]:
        """Encoding takes some 250 bytes a token, so text that may be far too long is counted."""
        room = context or MAX_TOKENIZED
        if len(text.encode()) > min(8 * room + 1024, MAX_TOKENIZED):
            for start in range(0, len(text), _SLICE_CHARS):
                ids = self.vocabulary.encode(text[start : start + _SLICE_CHARS], add_start=False)
                room -= len(ids) - _TOKENS_PER_CUT
                if room < 0:
                    raise _too_long(context)
        return self.vocabulary.encode(text, add_start=add_start)

    def _build_chat(
        self, request: GenerateRequest, context: int | None, pictures: Sequence[Picture]
    ) -> Prompt:
        chat = request.chat
        check_chat(chat)
        if (template := self._tool_template if chat.tools else self.template) is None:
            raise RequestError(NO_TEMPLATE)
        guard = self._constrain_calls and not request.allowed_token_ids
        text, reply, order = self._formats[template].prepare(chat, request.params, guard)
        check_limit("the length of the rendered chat", len(text), MAX_TEXT_BYTES)
        if not (pictures and self.placer):
            return Prompt(self._encode(text, False, context), reply)
        if (tokens := sum(picture.tokens for picture in pictures)) > (context or MAX_TOKENIZED):
            problem = f"its images alone have {tokens} tokens"
            raise ContextOverflow(problem, context) if context else _too_long(None)
        pictures = [pictures[number] for number in order]
        ids = self._encode(self.placer.spell(text, pictures), False, context)
        ids, images = self.placer.expand(ids, pictures)
        return Prompt(ids, reply, images=images)


def _too_long(context: int | None) -> RequestError:
    if context is None:
        return RequestError(f"the text has more than the limit of {MAX_TOKENIZED} tokens")
    return ContextOverflow(f"it has more than {context} tokens", context)
