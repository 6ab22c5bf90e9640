"""Chat templates, rendered in Jinja's sandbox with the names that transformers provides."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pelton_common.checkpoint import read_json, read_text
from pelton_common.errors import CheckpointError, RequestError
from pelton_common.tekken import has_only_tekken
from pelton_tokenizer.chat.tekken_template import tekken_template

NO_TEMPLATE = (
    "this model has no chat template: send a plain prompt, "
    "or start the server with --chat-template FILE"
)


class Verbatim(str):
    """Text that `tojson` leaves as it is."""


class ChatTemplate:
    def __init__(
        self, source: str, origin: Path, named_tokens: Mapping[str, str], day: date | None
    ) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_raise, strftime_now=partial(_now, day)
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"{origin}: line {error.lineno} of the chat template is invalid "
                f"({error.message}): fix it, or give --chat-template FILE"
            ) from None
        self._needs_parts = False
        self._needs_parts = not self._shows("Zq7") and self._shows([text_part("Zq7")])

    def render(
        self,
        messages: list[Any],
        tools: list[Any],
        variables: Mapping[str, Any],
        prompting: bool = True,
    ) -> str:
        """When `prompting`, the text ends with the start of the assistant's turn."""
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompting}
        try:
            text = self._template.render({"documents": None, **variables, **fixed})
            text.encode()  # JSON escapes can hold half a character
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        return text

    def own_text(self) -> str:
        """What the template writes itself: its source, and markers that it joins from parts."""
        texts = [self.source]
        for roles in (["user", "assistant", "user"], ["system", "user"], ["user", "tool"]):
            with suppress(RequestError):
                texts.append(self.render([{"role": r, "content": "a"} for r in roles], [], {}))
        return "\n".join(texts)

    def _shows(self, content: Any) -> bool:
        with suppress(RequestError):
            return "Zq7" in self.render([{"role": "user", "content": content}], [], {})
        return False


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message


def load_templates(
    folder: Path, override: str | None, named_tokens: Mapping[str, str], day: date | None = None
) -> tuple[ChatTemplate | None, ChatTemplate | None]:
    """Return the template for plain chats and the one for chats with tools.

    With a `day`, it is always its midnight to them.
    """
    if override and not Path(override).is_file():
        raise CheckpointError(f"--chat-template {override} is not a file: give a Jinja file")
    named = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    files = {"default": folder / "chat_template.jinja"} | named
    files = {"default": Path(override)} if override else files
    sources = {name: read_text(path) for name, path in files.items() if path.exists()}
    if not sources:
        path = folder / "chat_template.json"  # a processor's, which knows images
        path = path if path.exists() else folder / "tokenizer_config.json"
        sources = _named_sources(read_json(path, optional=True).get("chat_template"), path)
        if not any(sources.values()) and has_only_tekken(folder):
            sources = {"default": tekken_template(folder)}
        files = dict.fromkeys(sources, path)
    plain, with_tools = (
        ChatTemplate(sources[name], files[name], named_tokens, day) if sources.get(name) else None
        for name in ("default", "tool_use")
    )
    return plain, with_tools or plain


def _named_sources(setting: Any, path: Path) -> dict[str, str]:
    if setting is None or isinstance(setting, str):
        return {"default": setting or ""}
    try:
        if isinstance(setting, dict):
            return {name: str(source) for name, source in setting.items()}
        return {entry["name"]: str(entry["template"]) for entry in setting}
    except (KeyError, TypeError):
        raise CheckpointError(
            f"{path}: chat_template must be a string or a list of named templates"
        ) from None


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only passes it on."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if isinstance(value, Verbatim):
        return value
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(day: date | None, pattern: str) -> str:
    return (day or datetime.now()).strftime(pattern)
