"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from dataclasses import dataclass
from pathlib import Path

from pelton_engine.core.request import Sampling
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import describe

# With the value at which each does nothing.
_UNUSED = {
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": None,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    end_ids: frozenset[int]
    sampling: Sampling
    ignored: tuple[str, ...] = ()  # settings that would change what transformers generates


def read_generation_config(folder: Path, adapter: Path | None = None) -> GenerationConfig:
    """An adapter that is given as the model may have been trained to end on another token."""
    model = Settings.read(folder / "config.json")
    generation = Settings.read(folder / "generation_config.json", optional=True)
    text_model = model.section("text_config")
    declared = {token for each in (model, text_model, generation) for token in _end_ids(each)}
    declared |= _tokenizer_end_ids(folder) | (_tokenizer_end_ids(adapter) if adapter else set())
    vocab_size = describe(model).vocab_size  # a config may leave it to its family's default
    return GenerationConfig(
        end_ids=frozenset(token for token in declared if 0 <= token < vocab_size),
        sampling=_sampling(generation),
        ignored=tuple(
            k for k, idle in _UNUSED.items() if generation.get(k, idle) not in (idle, [])
        ),
    )


def read_tokenizer_size(folder: Path, vocab_size: int) -> int:
    """The embedding may have spare rows, after the last token that the tokenizer can spell."""
    settings = Settings.read(folder / "tokenizer_config.json", optional=True)
    ids = [int(key) for key in settings.section("added_tokens_decoder").values]
    ids += Settings.read(folder / "added_tokens.json", optional=True).values.values()
    if vocab_size - 1 not in ids:  # only then is it worth parsing the whole vocabulary
        tokenizer = Settings.read(folder / "tokenizer.json", optional=True)
        vocabulary = tokenizer.section("model").get("vocab")
        if not vocabulary:
            return vocab_size
        ids += vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
        ids += [entry["id"] for entry in tokenizer.get("added_tokens", [])]
    return min(vocab_size, max(ids) + 1)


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
