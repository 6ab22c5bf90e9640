"""Turn a request's input into token IDs.

The template adds the special tokens of a chat, the tokenizer those of a plain prompt, and nobody
adds any to IDs. Nothing that a chat holds can become a control token.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pelton.v1.text_pb2 import Chat, ChatMessage, GenerateRequest, Tool, ToolChoice
from pelton_common.errors import RequestError
from pelton_common.json_text import parse_json
from pelton_tokenizer.limits import (
    MAX_TEXT_BYTES,
    MAX_TOKENIZED,
    ContextOverflow,
    check_chat,
    check_context,
    check_limit,
)
from pelton_tokenizer.text.template import NO_TEMPLATE, ChatTemplate, load_templates
from pelton_tokenizer.text.tool_calls import (
    CLOSE_TAG,
    OPEN_TAG,
    CallForm,
    HermesParser,
    LlamaParser,
)
from pelton_tokenizer.text.tool_grammar import NO_ARGUMENTS, tool_grammar
from pelton_tokenizer.text.vocabulary import Vocabulary

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_MAX_JSON_DEPTH = 64
_SLICE_CHARS = 1 << 16
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
# Models write these, and templates look for them in what was written.
_REPLY_MARKERS = ("<think>", "</think>", OPEN_TAG, CLOSE_TAG)


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Sequence[int]
    new_call_parser: Callable[[], HermesParser | LlamaParser] | None = None
    grammar: str | None = None  # set when the reply must be tool calls
    offsets: Sequence[int] = ()  # of a scored text: where each token starts


class PromptBuilder:
    def __init__(self, folder: Path, template_file: str | None = None) -> None:
        self.vocabulary = Vocabulary(folder)
        self.template, self._tool_template = load_templates(
            folder, template_file, self.vocabulary.named_tokens
        )
        for template in filter(None, {self.template, self._tool_template}):
            self.vocabulary.reserve_markers(template.own_text(), but=_REPLY_MARKERS)

    def build(self, request: GenerateRequest, context: int | None = None) -> Prompt:
        """With a `context`, a prompt that leaves too little of it for the output is refused."""
        match request.WhichOneof("input"):
            case "prompt":
                prompt = self._build_text(request, context)
            case "chat":
                prompt = self._build_chat(request, context)
            case "token_ids":
                prompt = Prompt(request.token_ids.ids)
            case _:
                raise RequestError("the request has no input: set prompt, chat or token_ids")
        if context is not None:
            check_context(len(prompt.ids), request.params, context)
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

    def _build_chat(self, request: GenerateRequest, context: int | None) -> Prompt:
        chat = request.chat
        check_chat(chat)
        template = self._template_for(chat)
        schemas = _tool_schemas(chat.tools)
        forced = _forced_schemas(chat, schemas)
        constraint = request.params.WhichOneof("constraint")
        if forced and constraint:
            raise RequestError(f"{constraint} cannot be combined with a forced tool call")

        messages = list(map(_message, chat.messages))
        tools = [_tool(tool, schemas[tool.name]) for tool in chat.tools]
        variables = _parse_object(chat.template_variables, "template_variables")
        text = template.render(*self._as_plain_text([messages, tools, variables]))
        check_limit("the length of the rendered chat", len(text), MAX_TEXT_BYTES)
        ids = self._encode(text, False, context)

        form = template.call_form
        declined = chat.tool_choice == ToolChoice.TOOL_CHOICE_NONE and not forced
        if form is None or not tools or declined or constraint:
            return Prompt(ids)
        single = chat.single_tool_call or bool(chat.forced_tool)
        return Prompt(
            ids,
            HermesParser if form is CallForm.HERMES else partial(LlamaParser, schemas.keys()),
            tool_grammar(forced, form, self.vocabulary, single) if forced else None,
        )

    def _template_for(self, chat: Chat) -> ChatTemplate:
        template = self._tool_template if chat.tools else self.template
        if template is None:
            raise RequestError(NO_TEMPLATE)
        if chat.tools and template.call_form is None:
            raise RequestError(
                "tools cannot be used: this model's chat template does not show them in the "
                "Llama 3 or Hermes form; start the server with --chat-template FILE"
            )
        return template

    def _as_plain_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.vocabulary.as_plain_text(value)
        if isinstance(value, list):
            return [self._as_plain_text(item) for item in value]
        if isinstance(value, dict):
            return {self._as_plain_text(k): self._as_plain_text(v) for k, v in value.items()}
        return value


def _too_long(context: int | None) -> RequestError:
    if context is None:
        return RequestError(f"the text has more than the limit of {MAX_TOKENIZED} tokens")
    return ContextOverflow(f"it has more than {context} tokens", context)


def _message(message: ChatMessage) -> dict[str, Any]:
    """Templates test whether a key is present, so the unused ones are left out."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _past_arguments(call.arguments)},
        }
        for call in message.tool_calls
    ]
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {
        key: value for key, value in extras.items() if value
    }


def _past_arguments(text: str) -> dict[str, Any]:
    """Templates need an object, but a history keeps whatever a model once wrote."""
    try:
        return _parse_object("" if text.strip() == "null" else text.strip(), "arguments")
    except RequestError:
        return {"unparsed": text}


def _tool(tool: Tool, schema: dict[str, Any]) -> dict[str, Any]:
    description = {"description": tool.description} if tool.description else {}
    parameters = schema or {"type": "object", "properties": {}}
    function = {"name": tool.name, **description, "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_schemas(tools: Sequence[Tool]) -> dict[str, dict[str, Any]]:
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        if not _TOOL_NAME.fullmatch(tool.name) or tool.name in schemas:
            raise RequestError(
                f"tools[{index}].name is {tool.name[:130]!r}, but must be unique "
                "and have 1 to 128 letters, digits or _ . : / -"
            )
        schemas[tool.name] = _parse_object(tool.parameters, f"tools[{index}].parameters")
    return schemas


def _forced_schemas(chat: Chat, schemas: dict[str, Any]) -> dict[str, Any]:
    """The tools that the reply must choose from; none if it is free to be text."""
    if chat.tool_choice not in ToolChoice.values():
        raise RequestError(f"tool_choice is {chat.tool_choice}, which is no ToolChoice")
    if chat.forced_tool:
        if chat.forced_tool not in schemas:
            raise RequestError(f"the forced tool {chat.forced_tool[:130]!r} is not among tools")
        names = [chat.forced_tool]
    elif chat.tool_choice == ToolChoice.TOOL_CHOICE_REQUIRED:
        if not schemas:
            raise RequestError("tool_choice requires a call, but tools is empty")
        names = list(schemas)
    else:
        return {}
    for name in names:
        if schemas[name].get("type", "object") != "object":
            raise RequestError(f"the parameters of tool {name} must be a schema of type object")
    return {name: schemas[name] or NO_ARGUMENTS for name in names}


def _parse_object(text: str, field: str) -> dict[str, Any]:
    try:
        value = parse_json(text or "{}", _MAX_JSON_DEPTH)
    except ValueError as error:
        raise RequestError(f"{field} is {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{field} must be a JSON object")
    return value
