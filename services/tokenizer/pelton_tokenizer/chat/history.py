"""A chat's messages as its template takes them, so that it refuses and drops little."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from pelton.v1.text_pb2 import ChatMessage
from pelton_common.errors import RequestError
from pelton_tokenizer.chat.capabilities import REASONING_KEYS, Capabilities
from pelton_tokenizer.chat.parsers.base import Message, ReplyParser
from pelton_tokenizer.chat.template import Verbatim
from pelton_tokenizer.chat.tools import parse_object

_NO_RESULT = "[This call has no result.]"
_EMPTY = "[empty]"
_ACKNOWLEDGEMENT = "OK."


def template_messages(
    history: Sequence[ChatMessage], capabilities: Capabilities, as_plain_text: Callable[[Any], Any]
) -> list[Message]:
    """What is mended depends on the template alone, so each turn renders as it did before."""
    messages = [as_plain_text(_message(message, capabilities)) for message in history]
    if not capabilities.takes_empty_turns:
        messages = [m for m in messages if m != {"role": "assistant", "content": ""}]
    messages = list(_with_results_in_order(messages, capabilities))
    if not capabilities.keeps_later_system:
        awaits_answer = history[-1].role in ("user", "system")
        keeps_first = capabilities.keeps_first_system and (
            awaits_answer or capabilities.keeps_system_in_loops
        )
        messages = _without_later_system(messages, keeps_first)
    if not capabilities.keeps_calls:
        messages = [_with_calls_as_text(message, capabilities.parser) for message in messages]
    messages = _in_turns(_with_a_user(messages, capabilities), capabilities)
    if capabilities.keeps_calls and not capabilities.keeps_several_calls:
        messages = list(_one_call_a_turn(messages))
    if not capabilities.takes_empty_messages:
        messages = [
            m if m["content"] or "tool_calls" in m else m | {"content": _EMPTY} for m in messages
        ]
    return [capabilities.parser.adapt(_with_json_unquoted(message)) for message in messages]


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


def _with_results_in_order(
    messages: list[Message], capabilities: Capabilities
) -> Iterator[Message]:
    """Most templates print no IDs, so a result is known only by its place."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if message["role"] == "tool" and not capabilities.keeps_lone_results:
            message = _as_users(message)
        if "tool_calls" not in message:
            yield message
            continue
        turn = [message]
        while waiting and waiting[0]["role"] == "assistant" and "tool_calls" in waiting[0]:
            turn.append(waiting.popleft())
        yield (message := _joined(turn))
        following = []
        while waiting and waiting[0]["role"] != "assistant":
            following.append(waiting.popleft())
        results, others = _answers(message["tool_calls"], following)
        if any(results) or ((waiting or others) and not capabilities.takes_unanswered_calls):
            for call, result in zip(message["tool_calls"], results, strict=True):
                result = result or {
                    "role": "tool",
                    "tool_call_id": call["id"],
                    "content": _NO_RESULT,
                }
                yield result if capabilities.keeps_results else _as_users(result)
        waiting.extendleft(reversed(others))


def _answers(
    calls: list[Message], following: list[Message]
) -> tuple[list[Message | None], list[Message]]:
    """Each call's result, and the other messages. One with an unknown ID takes a free place."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call["id"]].append(place)
    results: list[Message | None] = [None] * len(calls)
    unplaced, others = [], []
    for message in following:
        if message["role"] == "tool" and (own := places[message.get("tool_call_id", "")]):
            results[own.popleft()] = message
        else:
            unplaced.append(message)
    free = deque(place for place, result in enumerate(results) if result is None)
    for message in unplaced:
        if message["role"] == "tool" and free:
            results[free.popleft()] = message
        else:
            others.append(message)
    return results, others


def _as_users(result: Message) -> Message:
    return {"role": "user", "content": f"[A tool's result]\n{result['content']}"}


def _with_a_user(messages: list[Message], capabilities: Capabilities) -> list[Message]:
    roles = [message["role"] for message in messages]
    first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    is_late = roles[first : first + 1] not in ([], ["user"]) and not capabilities.takes_answer_first
    if is_late or not roles or ("user" not in roles and not capabilities.takes_no_user):
        return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
    return messages


def _in_turns(messages: list[Message], capabilities: Capabilities) -> list[Message]:
    """For a template that wants the user and the assistant to alternate."""
    may_repeat = {"user": capabilities.takes_two_users, "assistant": capabilities.takes_two_answers}
    turns: list[Message] = []
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        follows_result = role == "user" and turns and turns[-1]["role"] == "tool"
        if follows_result and not capabilities.takes_user_after_result:
            turns.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        turns += run if may_repeat.get(role, True) else [_joined(run)]
    return turns


def _joined(messages: list[Message]) -> Message:
    joined = dict(messages[0])
    for key in ("content", *REASONING_KEYS):
        if texts := [message[key] for message in messages if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _with_json_unquoted(message: Message) -> Message:
    """Some templates put a result through `tojson`, which would escape JSON a second time."""
    text = message["content"].strip()
    is_json = message["role"] == "tool" and text[:1] + text[-1:] in ("{}", "[]")
    return message | {"content": Verbatim(message["content"])} if is_json else message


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
        for place, call in enumerate(calls):
            yield message | {"tool_calls": [call]}
            yield from results[place : place + 1]
            message = {"role": "assistant", "content": ""}
        yield from results[len(calls) :]
