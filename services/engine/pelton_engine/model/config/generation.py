"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path

from pelton_engine.core.checker import MAX_CHECKPOINT_BIASES
from pelton_engine.core.request import Sampling
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.families import describe

# Ways to decode that pelton lacks, with the value at which each is off.
_UNUSED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_RUNS = ("bad_words_ids", "sequence_bias")  # of which an entry is a run of tokens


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
        sampling=_sampling(generation, vocab_size),
        ignored=(
            *(key for key, off in _UNUSED.items() if generation.get(key, off) not in (off, [])),
            *(
                f"{key} of several tokens"
                for key in _RUNS
                if any(len(run) > 1 for run, _ in _runs(generation, key))
            ),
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


def _runs(settings: Settings, key: str) -> list[tuple[list[int], float]]:
    """Each run of tokens with its bias."""
    entries = settings.get(key, [])
    try:
        pairs = [(each, -math.inf) if key == "bad_words_ids" else each for each in entries]
        runs = [([operator.index(token) for token in run], float(bias)) for run, bias in pairs]
    except (OverflowError, TypeError, ValueError):
        raise settings.error(f"{key} is {entries!r:.80}, which transformers would refuse") from None
    if any(not bias < math.inf for _, bias in runs):
        raise settings.error(f"{key} holds a bias that is not below infinity")
    return runs


def _biases(settings: Settings, vocab_size: int) -> dict[int, float]:
    runs = [*_runs(settings, "sequence_bias"), *_runs(settings, "bad_words_ids")]
    ends = _end_ids(settings)  # transformers never takes one for a bad word
    biases = {
        run[0]: bias
        for run, bias in runs
        if len(run) == 1 and not (run[0] in ends and bias == -math.inf)
    }
    biases |= dict.fromkeys(settings.indices("suppress_tokens"), -math.inf)
    return {token: bias for token, bias in biases.items() if 0 <= token < vocab_size}


def _sampling(settings: Settings, vocab_size: int) -> Sampling:
    banned_first = sorted({*settings.indices("begin_suppress_tokens")})
    sampling = Sampling(
        temperature=settings.number("temperature", 1) if settings.flag("do_sample", True) else 0.0,
        top_k=max(0, int(settings.number("top_k", 0))),  # -1 also means off
        top_p=settings.number("top_p", 1),
        min_p=settings.number("min_p", 0),
        repetition_penalty=settings.positive("repetition_penalty", 1),
        logit_bias=_biases(settings, vocab_size),
        min_tokens=max(0, int(settings.number("min_new_tokens", 0))),
        banned_first=tuple(token for token in banned_first if 0 <= token < vocab_size),
    )
    if (count := len(sampling.logit_bias) + len(sampling.banned_first)) > MAX_CHECKPOINT_BIASES:
        raise settings.error(f"it biases {count} tokens, but the limit is {MAX_CHECKPOINT_BIASES}")
    if sampling.temperature < 0:
        raise settings.error(f"temperature is {sampling.temperature:g}, but must be at least 0")
    for key, value in (("top_p", sampling.top_p), ("min_p", sampling.min_p)):
        if not 0 <= value <= 1:
            raise settings.error(f"{key} is {value:g}, but must be from 0 to 1")
    return sampling
