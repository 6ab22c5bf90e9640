"""Chats for a model that has only tekken.json, whose version says how they are laid out."""

import re
from pathlib import Path

from pelton_common.checkpoint import TEKKEN, read_json

_FIRST_VERSION = 7  # earlier models were published with a template

# Tools stand before the last user message, and from version 13 before the first.
_TEMPLATE = """
{%- set offer = namespace(at=none) -%}
{%- for m in messages -%}
  {%- if m.role == 'user' and (version < 13 or offer.at is none) -%}
    {%- set offer.at = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
<s>
{%- for m in messages -%}
  {%- if tools and loop.index0 == offer.at -%}
    [AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
  {%- endif -%}
  {%- if m.role == 'system' -%}
    [SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]
  {%- elif m.role == 'user' -%}
    [INST]{{ m.content }}[/INST]
  {%- elif m.role == 'tool' -%}
    [TOOL_RESULTS]{{ m.tool_call_id ~ '[TOOL_CONTENT]' if version < 13 }}{{ m.content -}}
    [/TOOL_RESULTS]
  {%- else -%}
    {{ m.content or '' }}
    {%- for call in m.tool_calls or [] -%}
      {%- set name, arguments = call.function.name, call.function.arguments -%}
      {%- if version < 11 -%}
        {{ '[TOOL_CALLS][' if loop.first -}}
        {{ {'name': name, 'arguments': arguments, 'id': call.id} | tojson -}}
        {{ ']' if loop.last else ', ' }}
      {%- else -%}
        [TOOL_CALLS]{{ name }}{{ '[CALL_ID]' ~ call.id if version < 13 -}}
        [ARGS]{{ arguments | tojson }}
      {%- endif -%}
    {%- endfor -%}
    </s>
  {%- endif -%}
{%- endfor -%}
"""


def tekken_template(folder: Path) -> str:
    """Empty for a version that it does not cover. The tokenizer has been read, and is sound."""
    version = re.fullmatch(r"v(\d+)", str(read_json(folder / TEKKEN)["config"].get("version")))
    if not version or int(version[1]) < _FIRST_VERSION:
        return ""
    return f"{{% set version = {version[1]} %}}{_TEMPLATE}"
