"""A chat's messages as its template takes them, so that it refuses and drops little."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pelton.v1.text_pb2 import ChatMessage
from pelton_common.errors import RequestError
from pelton_tokenizer.chat.capabilities import REASONING_KEYS, Capabilities
from pelton_tokenizer.chat.parsers.base import Message, ReplyParser
from pelton_tokenizer.chat.tools import parse_object


def template_messages(
    history: Sequence[ChatMessage], capabilities: Capabilities, as_plain_text: Callable[[Any], Any]
) -> list[Message]:
    messages = [as_plain_text(_message(message, capabilities)) for message in history]
    if not capabilities.keeps_later_system:
        messages = _without_later_system(messages, capabilities.keeps_first_system)
    if not capabilities.takes_empty_turns:
        messages = [m for m in messages if m != {"role": "assistant", "content": ""}]
    if capabilities.takes_tools and not capabilities.keeps_calls:
        messages = [_with_calls_as_text(message, capabilities.parser) for message in messages]
    elif capabilities.takes_tools and not capabilities.keeps_several_calls:
        messages = list(_one_call_a_turn(messages))
    return list(map(capabilities.parser.adapt, messages))


def reasoning_and_text(message: ChatMessage, capabilities: Capabilities) -> tuple[str, str]:
    """A reply whose reasoning was left in its text comes back that way."""
    thinking, text = capabilities.parser.thinking, message.content.lstrip()
    if thinking is None or message.reasoning:
        return message.reasoning, message.content
    reasoning, closed, answer = text.removeprefix(thinking.opening).partition(thinking.closing)
    if text.startswith(thinking.opening) or (closed and capabilities.opens_thinking):
        return reasoning.strip("\n") if closed else reasoning.lstrip("\n"), answer.lstrip("\n")
    return "", message.content


def _message(message: ChatMessage, capabilities: Capabilities) -> Message:
    """Templates test whether a key is present, so the unused ones are left out."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _arguments(call.arguments)},
        }
        for call in message.tool_calls
    ]
    reasoning, text = message.reasoning, message.content
    if message.role == "assistant" and capabilities.keeps_reasoning:
        reasoning, text = reasoning_and_text(message, capabilities)
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    extras |= dict.fromkeys(REASONING_KEYS, reasoning)
    return {"role": message.role, "content": text} | {k: v for k, v in extras.items() if v}


def _arguments(text: str) -> dict[str, Any]:
    """Templates want an object. Anything else, such as JSON that was cut off, is shown in one."""
    try:
        return parse_object("" if text.strip() == "null" else text.strip(), "arguments")
    except RequestError:
        return {"unparsed": text}


def _without_later_system(messages: list[Message], keeps_first: bool) -> list[Message]:
    """The first ones become one. Any other stays in its place, as part of a user's message."""
    kept: list[Message] = []
    was_system = False
    for message in messages:
        is_system = message["role"] == "system"
        if is_system and not (keeps_first and all(m["role"] == "system" for m in kept[-1:])):
            message = message | {"role": "user"}
        if kept and (is_system or was_system) and kept[-1]["role"] == message["role"]:
            kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n\n{message['content']}"}
        else:
            kept.append(message)
        was_system = is_system
    return kept


def _with_calls_as_text(message: Message, parser: ReplyParser) -> Message:
    functions = [call["function"] for call in message.pop("tool_calls", ())]
    calls = [
        parser.write_call(function["name"], json.dumps(function["arguments"], ensure_ascii=False))
        for function in functions
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Several calls become as many turns, each followed by its result."""
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: list[Message] = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            yield message | {"tool_calls": [call]}
            yield from results[place : place + 1]
            message = {"role": "assistant", "content": ""}
        yield from results[len(calls) :]
