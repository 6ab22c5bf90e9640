"""The self-test's requests. Between them they call every op that a model's answers depend on."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pelton_engine.engine import Engine, SamplingParams

# Each takes other tiles of the GEMMs. A GPU's last is past a window and a split of the keys.
_LENGTHS = {"cpu": (1, 5, 20, 50, 270), "cuda": (1, 5, 20, 50, 120, 300, 2200)}
_TOKENS = range(3, 100)  # that every vocabulary has
_OUTPUT_TOKENS = 3
_COMMON = SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True, logprobs=5)
_SETTINGS = (
    replace(_COMMON, temperature=0),
    replace(_COMMON, temperature=1, top_k=20, top_p=0.9, presence_penalty=1.5),
    replace(_COMMON, temperature=0.7, top_k=0, top_p=1, logit_bias={1: 2.0}),
)


class _Request(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    adapter: str


class Requests:
    def __init__(self, engine: Engine, device: str, adapters: Sequence[str]) -> None:
        self._engine, draw = engine, random.Random(0)
        names, most = ["", *adapters], engine.capacity.max_context - _OUTPUT_TOKENS
        self._all = [
            _Request(
                draw.choices(_TOKENS, k=min(length, most)),
                replace(_SETTINGS[index % len(_SETTINGS)], seed=index),
                names[index % len(names)],
            )
            for index, length in enumerate(_LENGTHS[device])
        ]

    def __len__(self) -> int:
        return len(self._all)

    def answer(self, indices: Sequence[int]) -> Sequence[object]:
        """Runs these as one batch. Two answers are equal if they have the same bits."""
        prompts, params, adapters = zip(*(self._all[index] for index in indices), strict=True)
        return [each.logprobs for each in self._engine.generate(prompts, params, adapters)]
