"""The fields that chat and text completions share."""

import re
from typing import Annotated, Any, Literal

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax
from pydantic import BeforeValidator, ConfigDict, Field

from pelton.v1.text_pb2 import GenerateRequest
from pelton_tokenizer.api.http.body import Body, Float32, Ids, JsonText, Uint32, at_most
from pelton_tokenizer.api.http.choices import output_schema
from pelton_tokenizer.api.http.dialect import CallBody
from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.limits import (
    MAX_ALLOWED_TOKENS,
    MAX_ALTERNATIVES,
    MAX_BIAS_ENTRIES,
    MAX_CONVERTED_CHARS,
    MAX_LOGPROB_TOKENS,
    MAX_STOP_TOKENS,
    MAX_STOPS,
    check_limit,
)

FOREIGN_FIELDS: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "ebnf": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_whitespace_pattern": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora": ([],),
    "lora_path": (),
    "lora_request": (),
    "max_new_tokens": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_predict": (-1,),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_regex": ([],),
    "structural_tag": (),
    "suffix": ("",),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
_COPIED_PARAMS = {
    *("min_p", "min_tokens", "ignore_eos", "stop_token_ids", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logprob_token_ids", "logprobs_after_temperature"),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and value else value or []


# -1 is llama.cpp's word for no limit.
MaxTokens = Annotated[Uint32 | None, BeforeValidator(lambda value: None if value == -1 else value)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class NamedSchema(Body):
    content: JsonText = Field(alias="schema")
    strict: bool = False


class _Shared(Body):
    model_config = ConfigDict(frozen=True)  # or pydantic would copy a default for every request


class ResponseFormat(_Shared):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: JsonText | None = Field(default=None, alias="schema")  # as llama.cpp takes it

    def schema_text(self) -> str | None:
        named = self.json_schema
        schema, strict = (named.content, named.strict) if named else (self.content, False)
        return output_schema(self.type, schema, strict, "response_format.json_schema")


class StructuredOutputs(_Shared, extra="forbid"):
    json_schema: JsonText | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None


class StreamOptions(_Shared):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(CallBody):
    unsupported = FOREIGN_FIELDS

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Uint32, Field(ge=1)] = 1
    stop: Annotated[list[str], BeforeValidator(_listed), Field(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    max_tokens: MaxTokens = None
    min_tokens: Uint32 | None = None
    min_p: Float32 | None = None
    repetition_penalty: Float32 | None = None
    presence_penalty: Float32 | None = None
    frequency_penalty: Float32 | None = None
    logit_bias: Annotated[dict[Uint32, Float32], at_most(MAX_BIAS_ENTRIES)] | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MAX_STOP_TOKENS)] | None = None
    allowed_token_ids: Annotated[Ids, Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None = (
        None
    )
    ignore_eos: bool | None = None
    logprob_token_ids: Annotated[Ids, Field(max_length=MAX_LOGPROB_TOKENS)] | None = None
    logprobs_after_temperature: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    guided_grammar: str | None = None

    def _request(self, **prompt: Any) -> GenerateRequest:
        params = {name: getattr(self, name) for name in _COPIED_PARAMS}
        return self._new_request(
            {"max_tokens": self.max_tokens, **params, **self._constraint()},
            stop=self.stop,
            n=self.n,
            allowed_token_ids=self.allowed_token_ids,
            keep_stop=self.include_stop_str_in_output,
            keep_special_tokens=not self.skip_special_tokens,
            **prompt,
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
            ("lark_grammar", _as_lark(structured.grammar)),
            ("lark_grammar", _as_lark(self.guided_grammar)),
        ]
        given = [(kind, text) for kind, text in candidates if text is not None]
        if len(given) > 1:
            raise HttpError("give only one of response_format, structured_outputs and guided_*")
        return dict(given)


def _as_lark(grammar: str | None) -> str | None:
    """llama.cpp's GBNF is taken too, as vLLM takes it."""
    if grammar is None or "::=" not in grammar or is_lark_syntax(grammar):
        return grammar
    check_limit("the length of a GBNF grammar", len(grammar), MAX_CONVERTED_CHARS)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise HttpError(f"the grammar is not valid GBNF: {str(error)[:200]}") from None


def _one_of(choices: list[str] | None) -> str | None:
    if choices is None:
        return None
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)
