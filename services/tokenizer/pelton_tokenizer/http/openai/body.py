"""The fields that chat and text completions share."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import GenerateRequest
from pelton_tokenizer.http.body import Body, Float32, Ids, JsonText, Uint32, at_most
from pelton_tokenizer.http.exchange import HttpError
from pelton_tokenizer.limits import MAX_ALTERNATIVES, MAX_BIAS_ENTRIES, MAX_STOPS

FOREIGN_FIELDS: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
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
    "logprob_token_ids": ([],),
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
    "reasoning_effort": ("none",),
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
    *("temperature", "top_p", "min_p", "min_tokens", "ignore_eos", "stop_token_ids", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "priority"),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and value else value or []


# -1 is llama.cpp's word for no limit.
MaxTokens = Annotated[Uint32 | None, BeforeValidator(lambda value: None if value == -1 else value)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class NamedSchema(Body):
    content: JsonText = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: JsonText | None = Field(
        default=None, alias="schema"
    )  # as llama.cpp and others take it

    def schema_text(self) -> str | None:
        if self.type == "text":
            return None
        if schema := self.json_schema.content if self.json_schema else self.content:
            return schema
        if self.type == "json_schema":
            raise HttpError("response_format.json_schema is missing", param="response_format")
        return '{"type": "object"}'


class StructuredOutputs(Body, extra="forbid"):
    json_schema: JsonText | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    unsupported = FOREIGN_FIELDS

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Uint32, Field(ge=1)] = 1
    stop: Annotated[list[str], BeforeValidator(_listed), Field(max_length=MAX_STOPS)] = []
    cache_salt: str = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    max_tokens: MaxTokens = None
    min_tokens: Uint32 | None = None
    temperature: Float32 | None = None
    top_p: Float32 | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    min_p: Float32 | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Float32 | None = None
    presence_penalty: Float32 | None = None
    frequency_penalty: Float32 | None = None
    logit_bias: Annotated[dict[Uint32, Float32], at_most(MAX_BIAS_ENTRIES)] | None = None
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
            params=params,
            stop=self.stop,
            n=self.n,
            cache_salt=self.cache_salt,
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
