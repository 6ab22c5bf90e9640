"""A small template for each parser, and how its family writes a call."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.replies import Model
from tests.vocabularies import save_vocabulary, thinking_tokenizer

QUOTE = '<|"|>'


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else as_json(value)


def as_xml(arguments):
    texts = {k: v if isinstance(v, str) else as_json(v) for k, v in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


@dataclass(frozen=True)
class Family:
    shape: str  # of a call, with NAME and ARGUMENTS
    spell: Callable
    opening: str
    closing: str = ""
    thought: tuple = ("<think>", "</think>")
    controls: tuple = ()
    between: str = ""

    def call(self, name, arguments, spell=None):
        text = arguments if isinstance(arguments, str) else (spell or self.spell)(arguments)
        return (
            self.opening
            + self.shape.replace("NAME", name).replace("ARGUMENTS", text)
            + self.closing
        )

    def model(self, folder):
        value = "{{ call.function.arguments.key }}"
        call = self.call("{{ call.function.name }}", {"key": value}).replace("{{{", "{ {{")
        template = (
            f"{{# {self.thought} <|channel|>final<|message|> #}}"
            if self is HARMONY
            else f"{{# {self.thought} #}}"
        )
        template += "{{ tools }}{% for m in messages %}{{ m.content }}"
        template += f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
        template += f"{{% if enable_thinking is false %}}{''.join(self.thought)}{{% endif %}}"
        tokenizer = thinking_tokenizer()
        tokenizer.add_special_tokens([*self.controls, "<|other|>"])
        return Model(save_vocabulary(folder, tokenizer, chat_template=template))


HERMES = Family(
    '\n{"name": "NAME", "arguments": ARGUMENTS}\n',
    as_json,
    "<tool_call>",
    "</tool_call>",
    between="\n",
)
XML = Family(
    "\n<function=NAME>\nARGUMENTS</function>\n", as_xml, "<tool_call>", "</tool_call>", between="\n"
)
LLAMA = Family(
    '{"name": "NAME", "parameters": ARGUMENTS}',
    as_json,
    "<|python_tag|>",
    controls=("<|python_tag|>",),
    between="; ",
)
MISTRAL = Family(
    "NAME[ARGS]ARGUMENTS",
    as_json,
    "[TOOL_CALLS]",
    thought=("[THINK]", "[/THINK]"),
    controls=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
)
GEMMA = Family(
    "call:NAMEARGUMENTS",
    as_gemma,
    "<|tool_call>",
    "<tool_call|>",
    thought=("<|channel>thought\n", "<channel|>"),
    controls=("<|tool_call>", "<tool_call|>", QUOTE, "<|channel>", "<channel|>"),
)
NEXT = "<|end|><|start|>assistant"
HARMONY = Family(
    "commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    as_json,
    "<|channel|>",
    thought=("<|channel|>analysis<|message|>", NEXT),
    controls=tuple(
        f"<|{word}|>" for word in ("channel", "message", "end", "start", "constrain", "call")
    ),
    between=NEXT,
)
FAMILIES = {
    "hermes": HERMES,
    "xml": XML,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "gemma": GEMMA,
    "harmony": HARMONY,
}
