"""The JSON bodies that the routes take, and the GenerateRequest that each stands for."""

import codecs
import json
import re
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import Chat, GenerateRequest, TokenIds, ToolChoice
from pelton_tokenizer.http.exchange import HttpError
from pelton_tokenizer.limits import (
    MAX_COMPLETIONS,
    MAX_MESSAGES,
    MAX_STOPS,
    MAX_TOOLS,
    check_request,
)

_FLOAT32_MAX = 3.4e38
Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
Float32 = Annotated[float, Field(allow_inf_nan=False, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
Ids = Annotated[list[Uint32], Field(fail_fast=True)]
JsonObject = dict[str, Any]

# Fields of other servers that would change the result, with the values at which they do not.
# Any other unknown field is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "ebnf": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "no_repeat_ngram_size": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "repeat_penalty": (1,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
}
_COPIED_PARAMS = {
    *("temperature", "top_p", "min_p", "min_tokens", "ignore_eos", "stop_token_ids", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise HttpError(f"the body is not valid JSON in UTF-8: {error}") from None
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None
        for name, harmless in _UNSUPPORTED.items():
            if fields.get(name) not in (None, *harmless):
                raise HttpError(f"{name} is not supported: leave it out", param=name)
        return body


def _explain(error: ValidationError) -> HttpError:
    problem = error.errors(include_url=False)[0]
    path = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part[:40]}"
        for part in problem["loc"]
        if "[" not in str(part)  # pydantic's own tags, such as [key]
    )[1:]
    reason = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    given = "" if isinstance(value, dict | list) else f" is {json.dumps(value)[:80]}"
    return HttpError(f"{path or 'the body'}{given}: {reason}", param=path or None)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and value else value or []


def _joined_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"a part of type {str(kind)[:40]} is not supported: only text is")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return "\n".join(part["text"] for part in content)


def _json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


JsonText = Annotated[str, BeforeValidator(_json_text)]  # an object, or a string that holds one


class Function(Body):
    name: str
    description: str = ""
    parameters: JsonText = ""
    arguments: JsonText = ""


class FunctionEntry(Body):
    """A tool, a call of one, or the choice of one."""

    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: str
    content: Annotated[str, BeforeValidator(_joined_text)] = ""
    name: str = ""
    tool_calls: Annotated[list[FunctionEntry], Field(fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing, which only an assistant's may be")
        return self


class Conversation(Body):
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[FunctionEntry], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: JsonText = ""

    def chat(self) -> Chat:
        chat = Chat(template_variables=self.chat_template_kwargs)
        for message in self.messages:
            added = chat.messages.add(
                role="system" if message.role == "developer" else message.role,
                content=message.content,
                name=message.name,
                tool_call_id=message.tool_call_id,
            )
            for call in message.tool_calls:
                function = call.function
                added.tool_calls.add(id=call.id, name=function.name, arguments=function.arguments)
        for tool in self.tools:
            chat.tools.add(**tool.function.model_dump(exclude={"arguments"}))
        return chat


class NamedSchema(Body):
    content: JsonText = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def schema_text(self) -> str | None:
        if self.type != "json_schema":
            return '{"type": "object"}' if self.type == "json_object" else None
        if self.json_schema is None:
            raise HttpError("response_format.json_schema is missing", param="response_format")
        return self.json_schema.content


class StructuredOutputs(Body, extra="forbid"):
    json_schema: JsonText | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Uint32, Field(ge=1)] = 1
    stop: Annotated[list[str], BeforeValidator(_listed), Field(max_length=MAX_STOPS)] = []
    cache_salt: str = ""
    max_tokens: Uint32 | None = None
    min_tokens: Uint32 | None = None
    temperature: Float32 | None = None
    top_p: Float32 | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    min_p: Float32 | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Float32 | None = None
    presence_penalty: Float32 | None = None
    frequency_penalty: Float32 | None = None
    logit_bias: Annotated[dict[Uint32, Float32], Field(max_length=1 << 16)] | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    guided_grammar: str | None = None

    def requests(self) -> list[GenerateRequest]:
        raise NotImplementedError

    def _request(self, **prompt: Any) -> GenerateRequest:
        params = SamplingParams(
            max_tokens=self.max_tokens,
            top_k=None if self.top_k is None else max(0, self.top_k),
            seed=None if self.seed is None else self.seed % 2**64,
            **{name: getattr(self, name) for name in _COPIED_PARAMS},
            **self._constraint(),
        )
        return GenerateRequest(
            params=params, stop=self.stop, n=self.n, cache_salt=self.cache_salt, **prompt
        )

    def _constraint(self) -> dict[str, Any]:
        structured = self.structured_outputs
        candidates = [
            ("json_schema", self.response_format.schema_text()),
            ("json_schema", structured.json_schema),
            ("json_schema", self.guided_json),
            ("regex", structured.regex),
            ("regex", self.guided_regex),
            ("regex", _one_of(structured.choice)),
            ("regex", _one_of(self.guided_choice)),
            ("lark_grammar", structured.grammar),
            ("lark_grammar", self.guided_grammar),
        ]
        given = [(kind, text) for kind, text in candidates if text is not None]
        if len(given) > 1:
            raise HttpError("give only one of response_format, structured_outputs and guided_*")
        return dict(given)


def _one_of(choices: list[str] | None) -> str | None:
    if choices is None:
        return None
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: Uint32 | None = None
    logprobs: bool = False
    top_logprobs: Uint32 = 0
    tool_choice: Literal["auto", "none", "required"] | FunctionEntry = "auto"
    parallel_tool_calls: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def requests(self) -> list[GenerateRequest]:
        chat = self.chat()
        chat.single_tool_call = not self.parallel_tool_calls
        if isinstance(self.tool_choice, FunctionEntry):
            if not self.tool_choice.function.name:
                raise HttpError("tool_choice.function.name is empty", param="tool_choice")
            chat.forced_tool = self.tool_choice.function.name
        elif self.tool_choice != "auto":
            chat.tool_choice = ToolChoice.Value(f"TOOL_CHOICE_{self.tool_choice.upper()}")
        request = self._request(chat=chat)
        if self.max_completion_tokens is not None:
            request.params.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.params.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return [request]


def _batched(prompt: Any) -> Any:
    """A prompt is text or IDs, and a batch is a list of prompts."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    batch = prompt if is_batch else [prompt]
    for item in batch:
        if not isinstance(item, str | list):
            raise ValueError("must be text, a list of token IDs, or a list of either")
        for id in item if isinstance(item, list) else ():
            if type(id) is not int or not 0 <= id < 2**32:
                raise ValueError(f"{json.dumps(id)[:40]} is not a token ID")
    return batch


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_batched), Field(max_length=MAX_COMPLETIONS)]
    max_tokens: Uint32 | None = 16
    logprobs: Uint32 | None = None
    echo: bool = False
    add_special_tokens: Literal[True] = True

    def requests(self) -> list[GenerateRequest]:
        common = self._request()
        if self.logprobs is not None:
            common.params.logprobs = self.logprobs
            if self.echo:
                common.params.prompt_logprobs = self.logprobs
        check_request(common, len(self.prompt))  # before it is multiplied
        requests = [
            GenerateRequest(prompt=prompt)
            if isinstance(prompt, str)
            else GenerateRequest(token_ids=TokenIds(ids=prompt))
            for prompt in self.prompt
        ]
        for request in requests:
            request.MergeFrom(common)
        return requests


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    add_special_tokens: bool = True

    def request(self) -> GenerateRequest:
        if (self.prompt is None) == (not self.messages):
            raise HttpError("give either prompt or messages")
        if self.prompt is None:
            return GenerateRequest(chat=self.chat())
        return GenerateRequest(prompt=self.prompt)


class DetokenizeBody(Body):
    tokens: Ids
