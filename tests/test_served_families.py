"""Real chat templates on random checkpoints of their own families, through `pelton serve`."""

import json

import jsonschema
import pytest
from tokenizers import decoders, normalizers, pre_tokenizers

from tests.calls import fetch
from tests.chat.templates import CONTROL, SOURCES, needs_trl
from tests.checkpoints import save_checkpoint
from tests.families import GEMMA3, save_family
from tests.server import Server
from tests.vocabularies import WEATHER, byte_level_tokenizer, word_mark_tokenizer

pytestmark = [pytest.mark.slow, needs_trl]

QUESTION = {"role": "user", "content": "What is the weather in Oslo today, and in Lima?"}
TOOLS = [{"type": "function", "function": WEATHER | {"strict": True}}]


def gemma_tokenizer():
    """Byte fallback with a mark for a space, and none added at the start."""
    tokenizer = word_mark_tokenizer()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def serve(folder, tokenizer, template, end):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": end, "chat_template": SOURCES[template]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Server("--model", folder, "--workers", 1).ready()


def ask(server, messages, **body):
    reply = fetch(server, "/v1/chat/completions", {"messages": messages, "seed": 1, **body})
    assert reply.status == 200, reply.text
    return reply.json


@pytest.mark.parametrize(
    ("family", "make_tokenizer", "template", "end", "opening"),
    [
        (
            "gemma4 with layer inputs and shared KV",
            gemma_tokenizer,
            "gemma4",
            "<turn|>",
            "<|channel>",
        ),
        ("gpt_oss", byte_level_tokenizer, "gptoss", "<|return|>", "<|channel|>"),
    ],
    ids=["gemma4", "gpt_oss"],
)
def test_it_reasons_calls_a_tool_and_goes_on_from_the_result(
    tmp_path, family, make_tokenizer, template, end, opening
):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(sorted({*CONTROL.findall(SOURCES[template]), "<|constrain|>"}))
    # It opens its thinking and, as the penalty keeps it from doing so twice, thinks one letter.
    [letter] = tokenizer.encode("a", add_special_tokens=False).ids
    steering = {"logit_bias": {tokenizer.token_to_id(opening): 100, letter: 99}, "temperature": 0}
    settings = {"tools": TOOLS, "reasoning_effort": "high", "max_tokens": 200}
    with serve(save_family(tmp_path, family), tokenizer, template, end) as server:
        forcing = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_budget": 30}
        first = ask(server, [QUESTION], **settings, **forcing, **steering, frequency_penalty=2)
        [choice] = first["choices"]
        [call] = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
        jsonschema.validate(json.loads(call["function"]["arguments"]), WEATHER["parameters"])
        assert "aaaa" in choice["message"]["reasoning_content"]

        result = {"role": "tool", "tool_call_id": call["id"], "content": "Cold."}
        second = ask(server, [QUESTION, choice["message"], result], **settings | {"max_tokens": 5})
        cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached > first["usage"]["prompt_tokens"] - 16 > 200  # many windows


def test_a_small_gemma_3_has_a_token_past_its_embedding_and_no_tools(tmp_path):
    tokenizer = gemma_tokenizer()
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>", "<image_soft_token>"])
    rows = tokenizer.token_to_id("<image_soft_token>")
    save_checkpoint(tmp_path, "gemma3_text", **GEMMA3 | {"vocab_size": rows})
    with serve(tmp_path, tokenizer, "gemma3", "<end_of_turn>") as server:
        messages = [{"role": "system", "content": "Be brief."}, QUESTION]
        schema = {"name": "weather", "schema": WEATHER["parameters"]}
        layout = {"type": "json_schema", "json_schema": schema}
        [choice] = ask(server, messages, response_format=layout, max_tokens=200)["choices"]
        jsonschema.validate(json.loads(choice["message"]["content"]), WEATHER["parameters"])
        body = {"messages": messages, "tools": TOOLS}
        assert "tool" in fetch(server, "/v1/chat/completions", body).refusal
