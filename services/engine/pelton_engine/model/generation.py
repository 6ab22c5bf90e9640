"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from dataclasses import dataclass
from pathlib import Path

from pelton_engine.core.request import Sampling
from pelton_engine.model.settings import Settings


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    end_ids: frozenset[int]
    sampling: Sampling


def read_generation_config(folder: Path) -> GenerationConfig:
    model = Settings.read(folder / "config.json")
    generation = Settings.read(folder / "generation_config.json", optional=True)
    declared = _end_ids(model) | _end_ids(generation) | _tokenizer_end_ids(folder)
    vocab_size = model.count("vocab_size")
    return GenerationConfig(
        end_ids=frozenset(token for token in declared if 0 <= token < vocab_size),
        sampling=_sampling(generation),
    )


def _end_ids(settings: Settings) -> set[int]:
    value = settings.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise settings.error(f"eos_token_id is {value!r}, but must be a token ID or a list of them")
    return set(ids)


def _tokenizer_end_ids(folder: Path) -> set[int]:
    settings = Settings.read(folder / "tokenizer_config.json", optional=True)
    older = Settings.read(folder / "special_tokens_map.json", optional=True)
    token = settings.get("eos_token", older.get("eos_token"))
    if token is None:
        return set()
    text = token.get("content") if isinstance(token, dict) else token
    added = settings.section("added_tokens_decoder").values
    if ids := {int(key) for key, entry in added.items() if entry.get("content") == text}:
        return ids
    # Only then is it worth parsing the whole vocabulary.
    tokenizer = Settings.read(folder / "tokenizer.json", optional=True)
    return {entry["id"] for entry in tokenizer.get("added_tokens", []) if entry["content"] == text}


def _sampling(settings: Settings) -> Sampling:
    sampling = Sampling(
        temperature=settings.number("temperature", 1) if settings.flag("do_sample", True) else 0.0,
        top_k=max(0, int(settings.number("top_k", 0))),  # -1 also means off
        top_p=settings.number("top_p", 1),
        min_p=settings.number("min_p", 0),
        repetition_penalty=settings.positive("repetition_penalty", 1),
    )
    if sampling.temperature < 0:
        raise settings.error(f"temperature is {sampling.temperature:g}, but must be at least 0")
    for key, value in (("top_p", sampling.top_p), ("min_p", sampling.min_p)):
        if not 0 <= value <= 1:
            raise settings.error(f"{key} is {value:g}, but must be from 0 to 1")
    return sampling
