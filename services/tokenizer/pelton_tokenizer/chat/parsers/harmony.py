"""Harmony, of gpt-oss: a reply is several messages, each with a header that names its channel.

The channel `analysis` is reasoning. A header with `to=functions.name` is a call. The rest is text.
"""

import re
from contextlib import suppress

from pelton_tokenizer.chat.calls.held import NAME, NEVER, Call, Ending, HeldText
from pelton_tokenizer.chat.grammar.arguments import COMPACT, any_object, json_arguments
from pelton_tokenizer.chat.grammar.builder import Grammar, string
from pelton_tokenizer.chat.parsers.base import EARLY_TRIES, Message, ReplyParser, Sample, Thinking
from pelton_tokenizer.chat.splitter import Splitter, Start, Step
from pelton_tokenizer.chat.template import Verbatim
from pelton_tokenizer.chat.tools import Function, Offer

_TOKENS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>")
_CHANNEL, _MESSAGE, _END, _START, _CONSTRAIN, _CALL = _TOKENS
_NEXT = f"{_END}{_START}assistant"
_ANALYSIS = f"{_CHANNEL}analysis{_MESSAGE}"
_BOUNDS = (_END, _START, _CHANNEL)
_CHANNELS = ("analysis", "commentary", "final")
_HEADER_STARTS = (
    *(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=", f"assistant{_CHANNEL}"),
    *(f"{word}{rest}" for word in ("assistant", *_CHANNELS) for rest in (_MESSAGE, " to=")),
)
_HEADER = re.compile(
    rf"\A(\s*({re.escape(_START)}\w*|{re.escape(_CHANNEL)}({'|'.join(_CHANNELS)})?"
    rf"|{re.escape(_CONSTRAIN)}\w*|to={NAME}|json(?=\s*\Z)))*\s*"
)
_RECIPIENT = re.compile(rf"(\bto=(?!assistant\b)(functions\.)?|\bfunctions\.)(?P<name>{NAME})")


class Harmony(ReplyParser):
    name = "Harmony"
    thinks_with = Thinking(_ANALYSIS, _END, _TOKENS, resuming=f"{_START}assistant")
    frames_answers = True
    efforts = ("low", "medium", "high")

    @staticmethod
    def is_in(sample: Sample) -> bool:
        return f"{_CHANNEL}final{_MESSAGE}" in sample.source

    def read(self, reply: Splitter) -> Step[None]:
        marker = _END
        if reply.start is Start.THINKING:
            marker = yield from _read_thought(reply, "")
        elif reply.start is Start.MID_ANSWER:
            marker = yield from reply.text_until(*_BOUNDS)
        while marker:
            if marker != _END:  # the last message was left open
                reply.put_back(reply.markers.seen(marker))
            if (yield from reply.starts_with(*_HEADER_STARTS, keep=True)):
                marker = yield from _read_message(reply, follows_end=marker == _END)
            else:
                marker = yield from reply.text_until(*_BOUNDS)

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
        if message["role"] == "tool":  # Harmony's own library does not quote a result
            return message | {"content": Verbatim(message["content"])}
        if "tool_calls" in message and message["content"] and "thinking" in message:
            return message | {
                "thinking": f"{message['thinking']}\n\n{message['content']}",
                "content": "",
            }
        return message


def _read_message(reply: Splitter, follows_end: bool) -> Step[str]:
    """Returns the marker that ended it, if any."""
    markers, offer = reply.markers, reply.offer
    header, marker = yield from reply.hold_until(_MESSAGE, _END, "{")
    header = markers.spelled(header)
    is_analysis = bool(re.search(r"(\A\s*|\|>)analysis", header))
    if marker != _MESSAGE:  # the text follows the header at once
        body = _HEADER.sub("", header)
        header = header.removesuffix(body)
        if not marker and reply.ending is Ending.CUT and " " not in body:
            return ""  # it is the rest of the header
        is_analysis |= marker == _END and "final" not in header
        reply.put_back(body + markers.seen(marker))
    recipient = _RECIPIENT.search(header)
    name = recipient["name"] if recipient else ""
    is_function = "functions." in header
    if is_analysis and not (is_function or name in offer.callable):
        return (yield from _read_thought(reply, _ANALYSIS))
    if not (name and offer.callable):
        return (yield from reply.text_until(*_BOUNDS))
    body = ""
    for _ in range(EARLY_TRIES):  # a marker in a string does not end the message
        more, marker = yield from reply.hold_until(_END, _CALL)
        body += more
        held = HeldText(body, markers, offer, Ending.ENDED if marker else reply.ending)
        with suppress(ValueError, RecursionError):
            call, end = _parse(held, name)
            if not follows_end and body[end:].strip():
                raise ValueError("it may be an example in the message that was left open")
            reply.send([call])
            reply.put_back(body[end:] + markers.seen(marker and _END))
            return _END
        body += markers.seen(marker)
        if not marker:
            break
    reply.say(body)
    return (yield from reply.text_until())


def _read_thought(reply: Splitter, opening: str) -> Step[str]:
    reply.open_thought(opening)
    bounds = [_END] if reply.markers.exact else _BOUNDS  # a grammar lets a thought hold any other
    if marker := (yield from reply.thought_until(*bounds)):
        reply.close_thought(_END)
    return marker


def _parse(held: HeldText, name: str) -> tuple[Call, int]:
    literals = held.literals(0)
    arguments = {} if held.match(rf"\s*{held.own_end}", 0) else literals.arguments()
    following = held.tag(_START, _CHANNEL)
    end = held.after_arguments(arguments, literals.at, NEVER, following)
    return held.call(name, arguments, 0), end
