"""SmolVLM's real weights on real photos, through the SDKs and the manual's examples."""

import base64
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import matplotlib
import numpy as np
import openai
import pytest
from PIL import Image
from transformers import AutoProcessor

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.calls import joined
from tests.docs.pages import ROOT
from tests.media.pictures import build_prompt, data_url, image_part, saved, tiles_of
from tests.server import TIMEOUT, Server, metric

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLES = Path(matplotlib.get_data_path(), "sample_data")
PORTRAIT = (SAMPLES / "grace_hopper.jpg").read_bytes()  # in uniform, before a flag
PRESENT = (SAMPLES / "Minduka_Present_Blue_Pack.png").read_bytes()  # blue, on nothing
WHAT = {"type": "text", "text": "What is in this picture?"}
COLOUR = {"type": "text", "text": "What color is the box?"}
PORTRAYED = re.compile("woman|person|uniform|flag")
BRIEF = {"model": "vlm", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server():
    """Without tiles, a picture takes a seventeenth of the time."""
    flags = [
        "--model",
        SMOLVLM,
        "--served-name",
        "vlm",
        "--default-temperature",
        0,
        "--workers",
        2,
        "--resume-timeout",
        TIMEOUT,
    ]
    with Server(*flags, "--mm-processor-kwargs", '{"do_image_splitting": false}').ready() as server:
        yield server
        assert "Traceback" not in server.output


def test_its_own_files_give_the_ids_and_pixels_of_transformers():
    folder = find_checkpoint(SMOLVLM, TOKENIZER_FILES)
    messages = [{"role": "user", "content": [{"type": "image"}, WHAT]}]
    reference = AutoProcessor.from_pretrained(folder, backend="pil")
    text = reference.apply_chat_template(messages, add_generation_prompt=True)
    given = reference(text=text, images=[Image.open(io.BytesIO(PORTRAIT))], return_tensors="np")
    prompt = build_prompt(PromptBuilder(folder), WHAT["text"], images=[PORTRAIT])
    assert prompt.ids == given["input_ids"][0].tolist()
    ours = np.stack(tiles_of(prompt)).transpose(0, 3, 1, 2) / 127.5 - 1
    assert np.abs(ours - given["pixel_values"][0]).max() < 1e-5


def test_openai_chats_about_two_pictures_and_finds_the_first_cached(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

    def ask(*messages):
        reply = client.chat.completions.create(messages=messages, max_tokens=24, **BRIEF)
        return reply.choices[0].message.content, reply.usage

    first = {"role": "user", "content": [image_part(data_url(PORTRAIT)), WHAT]}
    answer, usage = ask(first)
    assert PORTRAYED.search(answer) and usage.prompt_tokens > 64
    second = {"role": "user", "content": [image_part(data_url(PRESENT)), COLOUR]}
    colour, usage = ask(first, {"role": "assistant", "content": answer.strip()}, second)
    assert "blue" in colour.lower() and usage.prompt_tokens_details.cached_tokens >= 64

    (exif := Image.Exif())[0x0112] = 6
    turned = saved(Image.open(io.BytesIO(PORTRAIT)).rotate(90, expand=True), exif=exif)
    parts = [{"type": "input_image", "image_url": data_url(turned), "detail": "auto"}]
    asked = {"role": "user", "content": [*parts, WHAT | {"type": "input_text"}]}
    assert (
        client.responses.create(input=[asked], max_output_tokens=24, **BRIEF).output_text == answer
    )


def test_anthropic_streams_an_answer_about_a_tools_picture(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(PRESENT).decode(),
    }
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "image", "source": source}],
    }
    messages = [
        {"role": "user", "content": "Take a photo."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "snap", "input": {}}],
        },
        {"role": "user", "content": [result, COLOUR]},
    ]
    with client.messages.stream(messages=messages, max_tokens=16, **BRIEF) as stream:
        reply = stream.get_final_message()
    assert "blue" in reply.content[0].text.lower()
    counted = client.messages.count_tokens(model="vlm", messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens > 64


@pytest.mark.parametrize("page", ["README.md", "docs/using/images.md"])
def test_the_manuals_examples(server, tmp_path, page):
    (tmp_path / "photo.jpg").write_bytes(PORTRAIT)
    env = {"PELTON_ADDRESS": server.address, "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    text = (ROOT / page).read_text().replace(".venv/bin/", "")
    text = text.replace("127.0.0.1:50051", server.address).replace(
        "http://127.0.0.1:8000", server.url
    )
    blocks = re.findall(r"with a text model -->\n```(\w+)\n(.*?)```", text, re.DOTALL)
    assert blocks
    for language, code in blocks:
        output = subprocess.check_output(
            [sys.executable if language == "python" else "bash", "-c", code],
            cwd=tmp_path,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=TIMEOUT,
        )
        assert PORTRAYED.search(output)


def test_a_reply_goes_on_with_the_same_bits_on_a_new_engine(server):
    options = {"images": [PORTRAIT], "max_tokens": 40, "ignore_eos": True, "logprobs": 0}
    with server.client() as client:
        whole = joined(client.chat("Describe it.", **options))
        pieces = client.chat("Describe it.", **options)
        first = next(pieces)
        [engine] = server.listeners(server.ports[2])
        engine.kill()
        assert joined([first, *pieces]).logprobs == whole.logprobs
    assert metric(server.url, "pelton_resumed_total") == 1
