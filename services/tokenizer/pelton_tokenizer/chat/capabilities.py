"""What a chat template does with each kind of message, found by rendering a few."""

from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from pelton_common.errors import RequestError
from pelton_tokenizer.chat.parsers import recognise
from pelton_tokenizer.chat.parsers.base import PROBE_TOOL, Message, ReplyParser, Sample
from pelton_tokenizer.chat.template import ChatTemplate
from pelton_tokenizer.chat.tools import Schema

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each family has its own
_SWITCHES = ("enable_thinking", "thinking")

_SIGN = "Zq7"  # text that is looked for in what is rendered
_USER = {"role": "user", "content": "hi"}
_ANSWER = {"role": "assistant", "content": "ok"}
_SYSTEM = {"role": "system", "content": _SIGN}
_RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "ok"}
_SIGNED = {"content": _SIGN}
_REASONING = dict.fromkeys(REASONING_KEYS, _SIGN)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "k"}}}
_BARE_TOOL = {"name": PROBE_TOOL, "parameters": _PARAMETERS}
_TOOL = _BARE_TOOL | {"description": "d"}


class Capabilities:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        prompt = self._render([_USER], _TOOL)
        answer, call = (
            self._render([_USER, m], _TOOL, False) for m in (_ANSWER, calls_message(_SIGN))
        )
        self.keeps_calls = _SIGN in call
        shared = len(commonprefix([answer, call]))  # noqa: RUF071 (by character, as is meant)
        turn = call[shared:] * self.keeps_calls
        self.parser = recognise(Sample(template.source, prompt, turn))
        thinking = self.parser.thinking
        self.opens_thinking = thinking is not None and prompt.rstrip().endswith(thinking.opening)
        self.takes_tools = PROBE_TOOL in prompt and type(self.parser) is not ReplyParser
        self.needs_descriptions = not self._render([_USER], _BARE_TOOL)
        self.keeps_several_calls = _SIGN in self._render(
            [_USER, calls_message("a", _SIGN)], _TOOL, False
        )

        signed = {"type": "string", "enum": [_SIGN], "description": _SIGN}
        self.follows_schemas = self._shows({"$ref": "#/$defs/a"}, a=signed) and self._shows(
            {"anyOf": [signed, {"type": "null"}]}
        )
        nested = {"type": "object", "properties": {"key": {"type": "string", "description": _SIGN}}}
        self.shows_nested_schemas = self._shows({"type": "array", "items": nested})
        self.shows_nullable = (
            len({self._offering({"type": "integer", "nullable": each}) for each in (True, False)})
            > 1
        )

        call_made = calls_message("a") if self.keeps_calls else _ANSWER
        self.keeps_results = self._keeps(_USER, call_made, _RESULT | _SIGNED)
        self.keeps_lone_results = self._keeps(_USER, _RESULT | _SIGNED) and self._keeps(
            _USER, _ANSWER, _RESULT | _SIGNED, _ANSWER, _USER
        )
        self.takes_user_after_result = self._keeps(_USER, call_made, _RESULT, _USER | _SIGNED)
        self.takes_unanswered_calls = self._keeps(_USER, call_made, _USER | _SIGNED)
        self.takes_two_users = self._keeps(_USER | _SIGNED, _USER)
        self.takes_two_answers = self._keeps(_USER, _ANSWER | _SIGNED, _ANSWER, _USER)
        firsts = [[_ANSWER | _SIGNED, _USER], [_ANSWER | _SIGNED]]
        firsts += (
            [[calls_message(_SIGN), _RESULT]] if self.keeps_calls and self.keeps_results else []
        )
        self.takes_answer_first = all(self._keeps(*messages) for messages in firsts)
        self.takes_no_user = self._keeps(_SYSTEM)
        self.takes_empty_messages = self._keeps(_USER | {"content": ""}, _ANSWER, _USER | _SIGNED)
        self.keeps_first_system = _SIGN in self._render([_SYSTEM, _USER])
        self.keeps_system_in_loops = self._keeps(_SYSTEM, _USER, call_made)
        self.keeps_later_system = _SIGN in self._render([_USER, _ANSWER, _SYSTEM, _USER])
        self.takes_empty_turns = bool(self._render([_USER, _ANSWER | {"content": ""}, _USER]))
        self.keeps_reasoning = any(
            _SIGN in self._render([_USER, message | _REASONING], _TOOL, False)
            for message in (_ANSWER, calls_message("a"))
        )

        self._switches = [name for name in _SWITCHES if self._heeds(name, True, False)]
        takes_effort = "reasoning_effort" in template.source
        self._efforts = [
            effort
            for effort in self.parser.efforts or EFFORTS
            if takes_effort and self._render([_USER], variables={"reasoning_effort": effort})
        ]
        self.can_stop_thinking = bool(self._switches) or (
            "none" in self._efforts and self._heeds("reasoning_effort", "none", "high")
        )

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template's own way to ask for this much thinking, or the nearest that it knows."""
        if not effort:
            return {}
        if effort == "auto":  # on; a template whose only switch is the effort starts at "none"
            needs_level = self.can_stop_thinking and not self._switches
            return (
                self.effort_variables("high")
                if needs_level
                else dict.fromkeys(self._switches, True)
            )
        if effort not in EFFORTS:
            words = ", ".join(("auto", *EFFORTS))
            raise RequestError(f"reasoning_effort is {effort[:40]!r}, but must be one of {words}")
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        known = [each for each in reversed(self._efforts) if each != "none" or each == effort]
        if known:
            rank = EFFORTS.index
            variables["reasoning_effort"] = min(known, key=lambda e: abs(rank(e) - rank(effort)))
        return variables

    def _keeps(self, *messages: Message) -> bool:
        """With tools and without, since some templates put them in the first user's message."""
        tools = (None, _TOOL) if self.takes_tools else (None,)
        return all(_SIGN in self._render(list(messages), tool) for tool in tools)

    def _shows(self, parameter: Schema, **definitions: Schema) -> bool:
        return _SIGN in self._offering(parameter, **definitions)

    def _offering(self, parameter: Schema, **definitions: Schema) -> str:
        parameters = {"type": "object", "properties": {"key": parameter}, "$defs": definitions}
        return self._render([_USER], _TOOL | {"parameters": parameters})

    def _heeds(self, name: str, *values: Any) -> bool:
        return len({self._render([_USER], variables={name: value}) for value in values}) > 1

    def _render(
        self,
        messages: list[Message],
        tool: Mapping[str, Any] | None = None,
        prompting: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Empty if the template refuses."""
        tools = [{"type": "function", "function": tool}] if tool else []
        try:
            return self.template.render(messages, tools, variables or {}, prompting)
        except RequestError:
            return ""


def calls_message(*values: str) -> Message:
    calls = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {"name": PROBE_TOOL, "arguments": {"key": value}},
        }
        for index, value in enumerate(values)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
