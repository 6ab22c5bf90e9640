"""Build requests from keyword arguments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pelton.images import ImageLike, chat_message, image_message
from pelton.spelling import did_you_mean, nearest
from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import Chat, ChatMessage, GenerateRequest, TokenIds, ToolChoice
from pelton.v1.tokenizer_pb2 import TokenizeRequest

# One user message, or messages with the fields of ChatMessage, whose content may be parts.
Messages = str | Sequence[ChatMessage | Mapping[str, Any]]

_REQUEST_FIELDS = frozenset(GenerateRequest.DESCRIPTOR.fields_by_name)
_CHAT_FIELDS = frozenset(Chat.DESCRIPTOR.fields_by_name)
_TOOL_CHOICES = {
    "auto": ToolChoice.TOOL_CHOICE_UNSPECIFIED,
    "none": ToolChoice.TOOL_CHOICE_NONE,
    "required": ToolChoice.TOOL_CHOICE_REQUIRED,
}


class Options(TypedDict, total=False):
    """The fields of SamplingParams and GenerateRequest. None leaves one unset."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    min_tokens: int | None
    logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    logprobs_after_temperature: bool | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    lark_grammar: str | None
    priority: int | None
    prediction: str | None
    stop: Sequence[str] | str | None
    allowed_token_ids: Sequence[int] | None
    keep_stop: bool | None
    keep_special_tokens: bool | None
    no_start_token: bool | None
    n: int | None
    cache_salt: str | None
    adapter: str | None
    timeout: float | None  # the call's deadline, in seconds


class ChatOptions(Options, total=False):
    images: Sequence[ImageLike] | None  # they go at the start of the last message
    tools: Sequence[Mapping[str, Any]] | None  # each with the fields of Tool
    tool_choice: str | None  # "auto", "none", "required" or a tool's name
    single_tool_call: bool | None
    allowed_tools: Sequence[str] | None
    template_variables: Mapping[str, Any] | None
    split_reasoning: bool | None  # thinking comes in a piece's `reasoning`, not in its `text`
    reasoning_effort: str | None
    reasoning_budget: int | None
    continue_final_message: bool | None


def prompt_request(prompt: str | Sequence[int], options: Options) -> GenerateRequest:
    fields = given_options(options, Options)
    if isinstance(prompt, str):
        return _request(fields, prompt=prompt)
    return _request(fields, token_ids=TokenIds(ids=prompt))


def chat_request(messages: Messages, options: ChatOptions) -> GenerateRequest:
    fields = given_options(options, ChatOptions)
    chat = _chat(messages)
    images = fields.pop("images", ())
    if not isinstance(images, list | tuple):
        raise TypeError("images must be a list")
    for image in reversed(images) if chat.messages else ():
        chat.messages[-1].images.insert(0, image_message(image))
    for tool in fields.pop("tools", ()):
        function = tool.get("function", tool)  # OpenAI's wrapping is accepted too
        chat.tools.add(
            name=function["name"],
            description=function.get("description"),
            parameters=_json_text(function.get("parameters") or ""),
            strict=function.get("strict"),
            input_grammar=function.get("input_grammar"),
        )
    choice = fields.pop("tool_choice", "auto")
    if choice in _TOOL_CHOICES:
        chat.tool_choice = _TOOL_CHOICES[choice]
    else:
        chat.forced_tool = choice
    chat.template_variables = _json_text(fields.pop("template_variables", ""))
    chat.MergeFrom(Chat(**{name: fields.pop(name) for name in fields.keys() & _CHAT_FIELDS}))
    return _request(fields, chat=chat)


def tokenize_request(text: Messages) -> TokenizeRequest:
    if isinstance(text, str):
        return TokenizeRequest(prompt=text)
    return TokenizeRequest(chat=_chat(text))


def given_options(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    if unknown := options.keys() - known.__annotations__.keys():
        meant = nearest(min(unknown), known.__annotations__)
        hint = did_you_mean(meant and repr(meant))
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}{hint}")
    return {name: v for name, v in options.items() if v is not None and name != "timeout"}


def _request(fields: dict[str, Any], **prompt: Any) -> GenerateRequest:
    if len(fields.keys() & {"json_schema", "regex", "lark_grammar"}) > 1:
        raise ValueError("give only one of json_schema, regex and lark_grammar")
    if "json_schema" in fields:
        fields["json_schema"] = _json_text(fields["json_schema"])
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    own = {name: fields.pop(name) for name in [*fields] if name in _REQUEST_FIELDS}
    return GenerateRequest(params=SamplingParams(**fields), **own, **prompt)


def _chat(messages: Messages) -> Chat:
    if isinstance(messages, str):
        return Chat(messages=[ChatMessage(role="user", content=messages)])
    return Chat(messages=[m if isinstance(m, ChatMessage) else chat_message(m) for m in messages])


def _json_text(value: Mapping[str, Any] | str) -> str:
    return value if isinstance(value, str) else json.dumps(value)
