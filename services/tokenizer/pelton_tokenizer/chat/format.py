"""A chat as the text of a prompt, with how its reply is to be held and read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import Chat, ChatMessage
from pelton_common.errors import RequestError
from pelton_tokenizer.chat.capabilities import Capabilities
from pelton_tokenizer.chat.grammar.builder import Grammar
from pelton_tokenizer.chat.grammar.reply import reply_grammar
from pelton_tokenizer.chat.history import reasoning_and_text, template_messages
from pelton_tokenizer.chat.images import ImageParts, with_marks
from pelton_tokenizer.chat.parsers import PARSERS
from pelton_tokenizer.chat.shown_schemas import SchemaWriter
from pelton_tokenizer.chat.splitter import Splitter, Start
from pelton_tokenizer.chat.template import ChatTemplate
from pelton_tokenizer.chat.tools import Function, Offer, parse_object, read_offer
from pelton_tokenizer.media.processor import Processor
from pelton_tokenizer.text.marker_tokens import MarkerTokens
from pelton_tokenizer.text.vocabulary import Vocabulary

_CUT = "PELTON_CONTINUES_HERE"
_NO_BUDGET = 1 << 24  # more than any context


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    new_splitter: Callable[[], Splitter] | None = None  # None: the reply is all text
    grammar: Grammar | None = None  # replaces the request's constraint
    left_out: tuple[str, ...] = ()  # what the model was not shown, for the log


class Rendered(NamedTuple):
    text: str
    reply: ReplyPlan
    image_order: list[int]  # the chat's images, by number, as their placeholders stand in the text


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        default_variables: Mapping[str, Any],
        processor: Processor | None,
    ) -> None:
        self._template, self._vocabulary = template, vocabulary
        self._default_variables = dict(default_variables)
        self._capabilities = Capabilities(template)
        self._images = ImageParts(template, processor) if processor else None
        self._parser = self._capabilities.parser
        self._markers = {
            exact: MarkerTokens(vocabulary, self._parser.markers, exact) for exact in (False, True)
        }

    def prepare(self, chat: Chat, params: SamplingParams, guard: bool) -> Rendered:
        """With `guard`, calls that no constraint holds are still held to their form and names."""
        self._check(chat)
        offer = read_offer(chat, params.HasField("constraint"))
        budget = chat.reasoning_budget if chat.HasField("reasoning_budget") else None
        effort = "none" if budget == 0 else chat.reasoning_effort or ("auto" if budget else "")
        if effort == "none":
            budget = None if self._capabilities.can_stop_thinking else 0
        elif budget and budget >= min(params.max_tokens or _NO_BUDGET, _NO_BUDGET):
            budget = None

        given = parse_object(chat.template_variables, "template_variables")
        variables = self._default_variables | self._capabilities.effort_variables(effort)
        variables |= self._as_plain_text(given)
        writer = SchemaWriter(self._capabilities)
        tools = self._as_plain_text([self._shown(function, writer) for function in offer.shown])
        image_order: list[int] = []

        def render(history: Sequence[ChatMessage], prompting: bool) -> str:
            messages = template_messages(history, self._capabilities, self._as_plain_text)
            if self._images:
                messages, image_order[:] = self._images.unmark(messages)
            return self._template.render(messages, tools, variables, prompting)

        history = with_marks(chat.messages)
        if chat.continue_final_message:
            text, start = self._continued(history, render)
        else:
            text = render(history, True)
            start = self._start_after(text)
        plan = self._plan(start, offer, params, budget, chat.split_reasoning, guard)
        if not writer.is_whole:
            plan = replace(plan, left_out=("schema_parts",))
        return Rendered(text, plan, image_order)

    def _check(self, chat: Chat) -> None:
        if chat.tools and not self._capabilities.takes_tools:
            raise RequestError(
                "tools cannot be used: this model's chat template does not show them in a form "
                f"that pelton reads ({', '.join(parser.name for parser in PARSERS)}); "
                "start the server with --chat-template FILE"
            )
        if (
            chat.split_reasoning
            and self._capabilities.keeps_reasoning
            and not self._parser.thinking
        ):
            raise RequestError(
                "this model writes its reasoning in a form that pelton does not read: to have it "
                'in the text, send reasoning_format "none" or start with --reasoning-format none'
            )

    def _continued(
        self, history: Sequence[ChatMessage], render: Callable[[Sequence[ChatMessage], bool], str]
    ) -> tuple[str, Start]:
        *earlier, last = history
        if last.role != "assistant" or last.tool_calls or not earlier:
            raise RequestError(
                "continue_final_message needs the last message to be an assistant's, "
                "without tool calls and after another message"
            )
        thinking = self._parser.thinking
        reasoning, answer = reasoning_and_text(last, self._capabilities)
        if answer:
            # As in transformers, a template that trims messages trims this one too.
            marked = ChatMessage(role=last.role, content=f"{last.content}{_CUT} ")
            marked.reasoning = last.reasoning
            text, found, rest = render([*earlier, marked], False).rpartition(_CUT)
            if not found:
                raise RequestError("the last message cannot be continued: the template drops it")
            return text if rest.startswith(" ") else text.rstrip(), Start.MID_ANSWER
        text = render(earlier, True)
        start = self._start_after(text)
        if thinking is None or not (reasoning or last.content) or start is Start.ANSWER:
            return text, start
        if start is Start.MAY_THINK:
            text += thinking.opening + thinking.padding
        text += self._vocabulary.as_plain_text(reasoning)
        if thinking.closing not in last.content:
            return text, Start.THINKING
        padding = thinking.padding
        return f"{text}{padding}{thinking.closing}{thinking.resuming}{padding * 2}", Start.ANSWER

    def _start_after(self, prompt: str) -> Start:
        thinking, ending = self._parser.thinking, prompt[-256:].rstrip()
        if thinking is None or ending.endswith(thinking.closing):
            return Start.ANSWER
        return Start.THINKING if ending.endswith(thinking.opening) else Start.MAY_THINK

    def _plan(
        self,
        start: Start,
        offer: Offer,
        params: SamplingParams,
        budget: int | None,
        apart: bool,
        guard: bool,
    ) -> ReplyPlan:
        parser = self._parser
        if not (parser.thinking or offer.callable):
            return ReplyPlan()
        if params.WhichOneof("constraint") and not apart:
            # All of the text must match, which leaves thinking no place.
            start = Start.ANSWER if start is Start.MAY_THINK else start
            budget, apart = 0, True
        grammar = Grammar(self._vocabulary, parser.markers)
        held = reply_grammar(grammar, parser, start, offer, params, budget)
        markers = self._markers[held is not None]
        if guard and held is None and offer.callable and grammar.all_tokens:
            rule = parser.guard(grammar, offer, start)
            held = grammar.start_with(rule) if rule else None
        if not (apart or held or offer.callable or markers.stand_ins):
            return ReplyPlan()  # a splitter would change nothing, and doubles the cost of a token
        return ReplyPlan(partial(Splitter, parser.read, markers, start, offer, apart), held)

    def _shown(self, function: Function, writer: SchemaWriter) -> dict[str, Any]:
        text, parameters = function.description, function.parameters
        parameters = parameters or {"type": "object", "properties": {}}
        if not self._capabilities.follows_schemas:
            parameters, note = writer.write(parameters)
            text = " ".join(filter(None, [text, note]))
        description = {"description": text} if text or self._capabilities.needs_descriptions else {}
        shown = {"name": function.name, **description, "parameters": parameters}
        return {"type": "function", "function": shown}

    def _as_plain_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._vocabulary.as_plain_text(value)
        if isinstance(value, list):
            return [self._as_plain_text(item) for item in value]
        if isinstance(value, dict):
            return {self._as_plain_text(k): self._as_plain_text(v) for k, v in value.items()}
        return value
