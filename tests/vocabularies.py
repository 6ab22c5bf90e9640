"""Checkpoint folders with a tokenizer and no weights, and chat templates that show tools."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
START_ID, END_ID = 1, 2
HERMES_TEMPLATE = """\
{{ bos_token }}
{% if tools %}
Call these as <tool_call>{"name": ..., "arguments": ...}</tool_call>:
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
{{ message.role }}{% if message.tool_call_id is defined %} {{ message.tool_call_id }}{% endif %}: \
{{ message.content }}
    {% for call in message.tool_calls or [] %}
<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>
    {% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
LLAMA_TEMPLATE = """\
{{- bos_token }}
{%- if messages[0].role == 'assistant' %}{{ raise_exception('The user speaks first') }}{% endif %}
{%- if tools is not none %}Reply {"name": ..., "parameters": ...} to call one of:
    {%- for tool in tools %}{{ tool | tojson(indent=0) }}{% endfor %}
{%- endif %}
{%- for message in messages %}
    {%- if message.content == 'skip me' %}{% continue %}{% endif %}
    {{- message.role }}:
    {%- if 'tool_calls' in message %}
        {%- generation %}{{ message.tool_calls[0].function | tojson }}{% endgeneration %}
    {%- else %}{{ message.content | trim }}{% endif %}
    {{- eos_token }}
{%- endfor %}
{%- if mood is defined %}({{ mood }}){% endif %}assistant:"""
THINKING_TEMPLATE = HERMES_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}",
).replace(
    "assistant:{% endif %}",
    "assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
)
WEATHER = {
    "name": "weather",
    "description": "The weather in a <city> & its área",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
        "required": ["city", "warm"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "clock"}
_CORPUS = "one two three go tea milk hi ping what does it mean user assistant"


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "tea <", "t> milk", "!;"])
    return _with_start_token(tokenizer)


def thinking_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def word_mark_tokenizer(metaspace=False):
    """Byte fallback with ▁ for a space, in Llama 2's older spelling or Mistral's newer one."""
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"onetwhr"]
    merges = []
    for word in ("▁one", "▁two", "▁three"):
        merges += [(word[:n], word[n]) for n in range(1, len(word)) if word[: n + 1] not in tokens]
        tokens += [word[:n] for n in range(2, len(word) + 1) if word[:n] not in tokens]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return _with_start_token(tokenizer)


def save_vocabulary(folder, tokenizer=None, **settings):
    """`settings` go into tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": HERMES_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    (folder / "config.json").write_text('{"vocab_size": 512}')
    return folder


def _with_start_token(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START_ID)]
    )
    return tokenizer
