"""Prompts with images, and what transformers makes of them."""

import json
from typing import NamedTuple

import numpy as np
import torch

from pelton_engine.engine import Image, SamplingParams
from tests.engine.reference import (
    assert_greedy,
    assert_scores,
    greedy,
    random_prompt,
    reference_logits,
)
from tests.towers import IMAGE_TOKEN

MEAN, STD = (120.0, 130.0, 110.0), (70.0, 60.0, 80.0)
BREAK_TOKEN = 5


class Illustrated(NamedTuple):
    tokens: list
    images: list


def illustrated(folder, sizes, seed=0, texts=(21, 9, 14)):
    """Random text, with random images between its parts."""
    config = json.loads((folder / "config.json").read_text())
    cell, tokens, images = _cell(config), random_prompt(texts[0]), []
    for (height, width), text in zip(sizes, texts[1:], strict=False):
        breaks = [BREAK_TOKEN] * (config["model_type"] == "mistral3")
        run = ([IMAGE_TOKEN] * (width // cell) + breaks) * (height // cell)
        pixels = np.random.default_rng([seed, len(images)]).bytes(height * width * 3)
        images.append(Image(height, width, len(tokens), len(run) - len(breaks), MEAN, STD, pixels))
        tokens += run + random_prompt(text, seed=text)
    return Illustrated(tokens, images)


def answers(engine, prompts, params):
    tokens, images = zip(*prompts, strict=True)
    return [(c.token_ids, c.logprobs) for c in engine.generate(tokens, params, images=images)]


def image_scores(engine, prompt):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [completion] = engine.generate([prompt.tokens], params, images=[prompt.images])
    return torch.tensor([entry.logprob for entry in completion.prompt_logprobs])


def assert_image_scores_as_reference(engine, folder, prompt):
    found, inputs = image_scores(engine, prompt), reference_inputs(folder, prompt)
    assert_scores(engine.runner.dtype_name, found, folder, prompt.tokens, **inputs)


def assert_sees_as_reference(engine, folder, prompt):
    """In its scores of the prompt, and in a greedy reply, which may hold no image token."""
    assert_image_scores_as_reference(engine, folder, prompt)
    banned = prompt.tokens[prompt.images[0].start]
    [(tokens, _)] = answers(engine, [prompt], greedy(20, logit_bias={banned: -100}))
    whole = prompt._replace(tokens=prompt.tokens + tokens)
    logits = reference_logits(folder, whole.tokens, **reference_inputs(folder, whole))
    logits[:, banned] -= 100
    assert_greedy(engine.runner.dtype_name, logits[len(prompt.tokens) - 1 : -1], tokens)


def photographed(folder, photo, question):
    """A chat with SmolVLM as its own processor makes it, in four tiles and a thumbnail."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    given = processor(text=text, images=[photo], size={"longest_edge": 1024}, return_tensors="pt")
    tokens = given["input_ids"][0]
    starts = (tokens == processor.image_token_id).nonzero()[::64, 0].tolist()
    tiles = (given["pixel_values"][0] * 127.5 + 127.5).round().byte().permute(0, 2, 3, 1)
    images = [
        Image(512, 512, start, 64, (127.5,) * 3, (127.5,) * 3, tile.numpy().tobytes())
        for start, tile in zip(starts, tiles, strict=True)
    ]
    return Illustrated(tokens.tolist(), images)


def reference_inputs(folder, prompt):
    """The model's arguments beside its token IDs."""
    config = json.loads((folder / "config.json").read_text())
    kind, vision = config["model_type"], config["vision_config"]
    arrays = [
        np.frombuffer(each.pixels, np.uint8).reshape(each.height, each.width, 3)
        for each in prompt.images
    ]
    planes = [
        ((torch.tensor(a) - torch.tensor(each.mean)) / torch.tensor(each.std)).permute(2, 0, 1)
        for a, each in zip(arrays, prompt.images, strict=True)
    ]
    types = torch.zeros(1, len(prompt.tokens), dtype=torch.long)
    for image in prompt.images:
        types[0, image.start : image.end] = 1
    if kind.startswith("qwen"):
        return {**_qwen_inputs(arrays, vision), "mm_token_type_ids": types}
    if kind == "gemma4":
        return {**_gemma4_inputs(planes, vision["patch_size"]), "mm_token_type_ids": types}
    if kind == "gemma4_unified":
        return {**_gemma4_inputs(planes, _cell(config)), "attention_mask": _masks(folder, types)}
    if kind == "gemma3":
        return {"pixel_values": torch.stack(planes), "token_type_ids": types}
    if kind == "mistral3":
        sizes = torch.tensor([each.shape[1:] for each in planes])
        padded = torch.zeros(len(planes), 3, *sizes.amax(0))
        for canvas, each in zip(padded, planes, strict=True):
            canvas[:, : each.shape[1], : each.shape[2]] = each
        return {"pixel_values": padded, "image_sizes": sizes}
    return {"pixel_values": torch.stack(planes)[None]}


def _qwen_inputs(arrays, vision):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        patch_size=vision["patch_size"],
        do_resize=False,
        do_rescale=False,
        image_mean=MEAN,
        image_std=STD,
    )
    return processor([each.astype(np.float32) for each in arrays], return_tensors="pt")


def _gemma4_inputs(planes, patch):
    from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches

    values = [torch.tensor(convert_image_to_patches(each.numpy(), patch)) for each in planes]
    grids = (torch.ones(each.shape[1] // patch, each.shape[2] // patch) for each in planes)
    places = [grid.nonzero().flip(1) for grid in grids]
    pad = torch.nn.utils.rnn.pad_sequence
    return {"pixel_values": pad(values, True), "image_position_ids": pad(places, True, -1)}


def _masks(folder, types):
    """Those that it generates with. A plain forward pass makes Gemma 3's."""
    from transformers import AutoConfig, Gemma4UnifiedForConditionalGeneration

    config, embeddings = AutoConfig.from_pretrained(folder), torch.empty(*types.shape, 1)
    config._attn_implementation = "sdpa"
    create = Gemma4UnifiedForConditionalGeneration.create_masks_for_generate
    return create(config, embeddings, None, None, None, types)


def _cell(config):
    vision = config["vision_config"]
    if config["model_type"] == "gemma3":
        return vision["image_size"] // int(config["mm_tokens_per_image"] ** 0.5)
    keys = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")
    return vision["patch_size"] * next(
        (config | vision)[key] for key in keys if key in config | vision
    )
