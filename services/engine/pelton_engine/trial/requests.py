"""The self-test's requests. Between them they call every op that a model's answers depend on."""

import math
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from pelton_common.checkpoint import find_checkpoint
from pelton_common.retrieval import EMBED, read_retrieval
from pelton_engine.core.vision.image import CHANNELS, Image, ImageRules
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.device import choose_device

# Each takes other tiles of the GEMMs. A GPU's last is past a window and a split of the keys.
_LENGTHS = {"cpu": (1, 5, 20, 50, 270), "cuda": (1, 5, 20, 50, 120, 300, 2200)}
_IMAGE_CELLS = (3, 10)
_TOKENS = range(3, 100)  # that every vocabulary has
_OUTPUT_TOKENS = 3
_COMMON = SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True, logprobs=5, seed=0)
_SETTINGS = (
    replace(_COMMON, temperature=0),
    replace(_COMMON, temperature=1, top_k=20, top_p=0.9, presence_penalty=1.5),
    replace(_COMMON, temperature=0.7, top_k=0, top_p=1, logit_bias={1: 2.0}),
)


# Runs some of the requests as one batch. Two answers are equal if they have the same bits.
Answer = Callable[[list[Any]], Sequence[object]]


class _Generation(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    adapter: str = ""
    images: Sequence[Image] = ()


def choose_requests(engine: Engine, options: EngineOptions) -> tuple[list[Any], Answer]:
    draw, room = random.Random(0), engine.max_context - _OUTPUT_TOKENS
    lengths = _LENGTHS[choose_device(options)[0].type]
    texts = [draw.choices(_TOKENS, k=min(length, room)) for length in lengths]
    if retrieval := read_retrieval(find_checkpoint(options.model)):
        return texts, engine.embed if retrieval.task == EMBED else engine.score
    settings, adapters = cycle(_SETTINGS), cycle(["", *options.lora])
    requests = [_Generation(text, next(settings), next(adapters)) for text in texts]
    if tower := engine.capacity.tower:
        pictured = (_with_image(tower.rules, cells, draw) for cells in _IMAGE_CELLS)
        requests += [request for request in pictured if len(request.prompt) <= room]
    return requests, partial(_generate, engine)


def _with_image(rules: ImageRules, cells: int, draw: random.Random) -> _Generation:
    """A square of about so many tokens a side."""
    most = min(cells, math.isqrt(rules.most_tokens)) * rules.cell
    side = max((side for side in rules.sides if side <= most), default=rules.sides[0])
    across, text = side // rules.cell, draw.choices(_TOKENS, k=4)
    row = [rules.token] * across + ([text[0]] if rules.has_breaks else [])
    tokens = (row * across)[: len(row) * (across - 1) + across]
    pixels, middle = draw.randbytes(side * side * CHANNELS), (127.5,) * CHANNELS
    image = Image(side, side, len(text), len(tokens), middle, middle, pixels)
    return _Generation([*text, *tokens, *text], _SETTINGS[0], images=[image])


def _generate(engine: Engine, requests: list[_Generation]) -> Sequence[object]:
    prompts, params, adapters, images = zip(*requests, strict=True)
    # With a digest that it has seen, the tower would not run again.
    unseen = [[replace(image, digest=os.urandom(32)) for image in own] for own in images]
    return [each.logprobs for each in engine.generate(prompts, params, adapters, unseen)]
