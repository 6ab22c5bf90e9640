"""What the simulated users say."""

import random
from dataclasses import dataclass

# Common enough to be one token each in any vocabulary.
_TEXT = (
    "the of and to in is that for it as was with be by on not he this are or his from at which "
    "but have an had they you were their one all we can her has there been if more when will "
    "would who so no water wheel river power stone mill light city house road time year day work"
)
WORDS = _TEXT.split()


@dataclass(frozen=True, slots=True)
class Scenario:
    """Lengths are means: each request draws from half to one and a half times as much."""

    prompt_words: int
    output_tokens: int
    system_words: int = 0  # of a system prompt that every user shares
    turns: int = 1
    hangs_up: bool = False  # partway through the answer
    task: str = "generate"  # or embed or rerank, whose prompts' tokens count as the output
    texts: int = 1  # in one such call

    def system_prompt(self) -> str:
        return " ".join(random.Random(0).choices(WORDS, k=self.system_words))

    def question(self) -> str:
        return " ".join(random.choices(WORDS, k=_around(self.prompt_words)))

    def answer_length(self) -> int:
        return _around(self.output_tokens)


def _around(mean: int) -> int:
    return random.randint(mean - mean // 2, mean + mean // 2)


SCENARIOS = {
    "chat": Scenario(prompt_words=256, output_tokens=128),
    "turns": Scenario(prompt_words=32, output_tokens=64, system_words=512, turns=4),
    "long": Scenario(prompt_words=4096, output_tokens=32),
    "hang-up": Scenario(prompt_words=256, output_tokens=512, hangs_up=True),
    "embed": Scenario(prompt_words=128, output_tokens=0, task="embed", texts=32),
    "rerank": Scenario(prompt_words=128, output_tokens=0, task="rerank", texts=32),
}
