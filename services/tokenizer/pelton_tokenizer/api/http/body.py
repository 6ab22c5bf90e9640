"""What the JSON bodies of all dialects share: parsing, and refusals that name the field."""

import codecs
import json
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Annotated, Any, ClassVar, Self

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from pelton_tokenizer.api.http.exchange import HttpError
from pelton_tokenizer.limits import MAX_FIELDS, MAX_JSON_NODES, check_json
from pelton_tokenizer.telemetry.refusals import without_quotes

_FLOAT32_MAX = 3.4e38
Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
Float32 = Annotated[float, Field(allow_inf_nan=False, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
Ids = Annotated[list[Uint32], Field(fail_fast=True)]
JsonObject = dict[str, Any]


class Body(BaseModel):
    # Fields that would change the result, with the values at which they do not. Any other
    # unknown field is ignored.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        _check_count(MAX_FIELDS, fields)
        return {name: value for name, value in fields.items() if value is not None}

    @cached_property
    def left_out(self) -> set[str]:
        """What the model is not shown, for the log. Known once the requests are made."""
        return set()

    @classmethod
    def parse(
        cls, raw: bytes | bytearray, restore: Callable[[Any], Any] = lambda same: same
    ) -> Self:
        """`restore` puts back what was lifted out of the JSON."""
        if len(raw) > MAX_JSON_NODES:
            check_json("the body", [bytes(raw)])
        try:  # cached strings would each keep a block of a large body's memory
            fields = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), cache_strings=False)
        except ValueError as error:
            raise HttpError(f"the body is not valid JSON in UTF-8: {error}") from None
        try:
            body = cls.model_validate(restore(fields))
        except ValidationError as error:
            raise _explain(error) from None
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in (None, *harmless):
                raise HttpError(f"{name} is not supported: leave it out", param=name)
        return body


def at_most(limit: int) -> BeforeValidator:
    """pydantic's own `max_length` checks all of an object's entries first."""
    return BeforeValidator(partial(_check_count, limit))


def only(*kinds: str) -> AfterValidator:
    """For a `type`, of which the API has more than pelton serves."""

    def check(kind: str) -> str:
        if kind not in kinds:
            raise ValueError(f"that is not supported: use one of {', '.join(kinds)}")
        return kind

    return AfterValidator(check)


def _check_count(limit: int, value: Any) -> Any:
    if isinstance(value, dict) and len(value) > limit:
        raise ValueError(f"has {len(value)} entries, but the limit is {limit}")
    return value


def _explain(error: ValidationError) -> HttpError:
    problems = error.errors(include_url=False)
    # Of a union's members, the one that came furthest is the one that was meant.
    of_first_field = (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1])
    problem = max(of_first_field, key=lambda each: len(each["loc"]))
    parts = [part for part in problem["loc"] if "[" not in str(part)]  # not pydantic's own tags
    path = _path(parts)
    reason = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    given = "" if isinstance(value, dict | list) else f" is {json.dumps(value)[:80]}"
    refusal = HttpError(f"{path or 'the body'}{given}: {reason}", param=path or None)
    known = _field_names(Body)  # any other part is a key of the caller's
    own_path = _path([part for part in parts if isinstance(part, int) or part in known])
    refusal.cause = f"{own_path or 'the body'}: {without_quotes(reason)}"
    return refusal


def _path(parts: list[int | str]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in parts)[1:]


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    names = (field.alias or name for name, field in model.model_fields.items())
    return frozenset(names).union(*map(_field_names, model.__subclasses__()))


def _json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


JsonText = Annotated[str, BeforeValidator(_json_text)]  # an object, or a string that holds one
