"""Harmony, of gpt-oss: a reply is several messages, each with a header that names its channel.

The channel `analysis` is reasoning. A header with `to=functions.name` is a call. The rest is text.
"""

import re
from functools import partial

from pelton.v1.text_pb2 import ToolCall
from pelton_tokenizer.chat.grammar.arguments import COMPACT, any_object, json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import Message, ReplyParser, Sample, Thinking
from pelton_tokenizer.chat.parsers.json_calls import JSON
from pelton_tokenizer.chat.splitter import Splitter, Start, Step
from pelton_tokenizer.chat.tools import Function, Offer, new_call

_TOKENS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>")
_CHANNEL, _MESSAGE, _END, _START, _CONSTRAIN, _CALL = _TOKENS
_NEXT = f"{_END}{_START}assistant"
_ANALYSIS = f"{_CHANNEL}analysis{_MESSAGE}"
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")


class Harmony(ReplyParser):
    name = "Harmony"
    thinks_with = Thinking(_ANALYSIS, _END, _TOKENS, resuming=f"{_START}assistant")
    frames_answers = True
    efforts = ("low", "medium", "high")

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return f"{_CHANNEL}final{_MESSAGE}" in sample.source

    def read(self, reply: Splitter) -> Step[None]:
        if reply.start is Start.THINKING:
            yield from reply.reasoning_until(_END, "")
        elif reply.start is Start.MID_ANSWER:
            yield from reply.text_until(_END)
        while True:
            header, more = yield from reply.hold_until(_MESSAGE)
            if not more:
                return
            header = reply.markers.spelled(header)
            recipient = _RECIPIENT.search(header)
            if f"{_CHANNEL}analysis" in header and not (recipient and recipient[1]):
                yield from reply.reasoning_until(_END, _ANALYSIS)
            elif recipient:
                body, _ = yield from reply.hold_until(_END, _CALL)
                reply.call(partial(_parse, recipient[2], reply.markers.spelled(body)), body)
            else:
                yield from reply.text_until(_END)

    def answer(self, grammar: Grammar, offer: Offer, text: str | None, start: Start) -> str:
        if start is Start.MID_ANSWER:
            return text or grammar.text()
        rules = [self.one_call(grammar, offer)] if offer.callable else []
        if not offer.required:
            rules.append(
                f"{grammar.literal(f'{_CHANNEL}final{_MESSAGE}')} {text or grammar.text()}"
            )
        if offer.required or text or not offer.callable:
            return grammar.choice(rules)
        preamble = grammar.literal(f"{_CHANNEL}commentary{_MESSAGE}")
        return f"({preamble} {grammar.text_until(_NEXT)})? {grammar.choice(rules)}"

    def guard(self, grammar: Grammar, offer: Offer, start: Start) -> str | None:
        if start is Start.MID_ANSWER:
            return None
        literal, text = grammar.literal, grammar.text()
        to = grammar.choice(string(f" to=functions.{name}") for name in offer.callable)
        channel = grammar.rule(f'{literal(_CHANNEL)} ("analysis" | "commentary")')
        kind = f'(" json" | " code" | " "? {literal(_CONSTRAIN)} "json")?'
        call = f"({to} {channel} | {channel} {to}) {kind} {literal(_MESSAGE)} {any_object(grammar)}"
        message = grammar.rule(f"{channel} {literal(_MESSAGE)} {text}")
        last = grammar.choice([message, call, f"{literal(f'{_CHANNEL}final{_MESSAGE}')} {text}"])
        reply = f"({message} {literal(_NEXT)})* {last}"
        return f"{text} ({literal(_NEXT)} {reply})?" if start is Start.THINKING else reply

    def call(self, grammar: Grammar, function: Function) -> str:
        """With its header, whose recipient the template puts first, and the model often second."""
        to = f" to=functions.{function.name}"
        headers = [
            grammar.literal(f"{route}{kind}{_MESSAGE}")
            for route in (f"{to}{_CHANNEL}commentary", f"{_CHANNEL}commentary{to}")
            for kind in (" json", f" {_CONSTRAIN}json")
        ]
        return f"{grammar.choice(headers)} {json_arguments(grammar, function, COMPACT)}"

    def adapt(self, message: Message) -> Message:
        """Before a call, the template takes reasoning or text, and renders either as reasoning."""
        if "tool_calls" in message and message["content"] and "thinking" in message:
            return message | {
                "thinking": f"{message['thinking']}\n\n{message['content']}",
                "content": "",
            }
        return message


def _parse(name: str, body: str) -> list[ToolCall]:
    return [new_call(name, JSON.decode(body.strip() or "{}"))]
