"""Image files for tests, and checkpoint folders that take images but have no weights."""

import base64
import io
import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from pelton.requests import chat_request
from pelton_tokenizer.media.intake import read_pictures
from pelton_tokenizer.media.sources import take_sources
from tests.vocabularies import HERMES_TEMPLATE, byte_level_tokenizer, save_vocabulary

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
GEMMA3_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}


class Family(NamedTuple):
    model_type: str
    tokens: list
    image: dict  # the settings of its image processor
    processor: dict = {}  # noqa: RUF012 (never changed)
    named_tokens: dict = {}  # noqa: RUF012


QWEN = Family(
    "qwen3_5",
    QWEN_TOKENS,
    {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 4096, "longest_edge": 200_000}}
    | HALVES,
)


def noise(width, height, seed=0):
    """Every pixel differs, so that any other size, filter or crop shows."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def save_family(folder, family=QWEN, template=HERMES_TEMPLATE, markers=(), nested=False):
    """With `nested`, the settings lie where transformers 5 saves them."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([*family.tokens, *markers])
    save_vocabulary(
        folder, tokenizer, chat_template=template, extra_special_tokens=family.named_tokens
    )
    files = {
        "config": {"model_type": family.model_type, "vocab_size": 512},
        "processor_config": family.processor
        | ({"image_processor": family.image} if nested else {}),
    }
    for name, content in (
        files if nested else files | {"preprocessor_config": family.image}
    ).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def build_prompt(builder, messages, **options):
    """As the service would, from messages in the Python client's form."""
    request = chat_request(messages, options)
    pictures = read_pictures(take_sources(request.chat), builder.placer.processor)
    return builder.build(request, pictures=pictures)


def tiles_of(prompt):
    """The bytes of each of its images, as [height, width, 3]."""
    pixels = {}
    for picture in dict.fromkeys(image.picture for image in prompt.images):
        pixels |= zip(picture.digests, map(b"".join, picture.pixels()), strict=True)
    messages = [image.message for image in prompt.images]
    return [np.frombuffer(pixels[m.digest], "u1").reshape(m.height, m.width, 3) for m in messages]
